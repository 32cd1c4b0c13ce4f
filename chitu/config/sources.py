"""Reads what users write: files, command-line values and the names of models.

Every scalar stays the text that was typed. Only the schema knows whether `1e5` is a number or an
API key, and YAML's and Hydra's own readers would decide that too early.
"""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from chitu.config.convert import convert
from chitu.config.schema import ModelConfig
from chitu.errors import ChituError

BUILT_IN = Path(__file__).with_name("serve_config.yaml")
_PRESETS = BUILT_IN.with_name("models")


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def presets() -> dict[str, ModelConfig]:
    """Every preset by name. `auto` is among them, with no source and no architecture."""
    return {name: named_model(name) for name in preset_names()}


def named_model(name: str) -> ModelConfig:
    """A preset, or else the checkpoint at that location."""
    if name in preset_names():
        return convert(read_yaml(_PRESETS / f"{name}.yaml"), ModelConfig, "models")
    return ModelConfig(name=name, ckpt_dir=name)


def with_usual_draft(models: ModelConfig) -> ModelConfig:
    """A model that is given by its Hub id gets the draft model of the preset for that id."""
    location, name = models.location, models.location.rpartition("/")[2]
    if models.draft or models.source or name not in preset_names() or is_there(location):
        return models
    preset = named_model(name)
    return replace(models, draft=preset.draft) if preset.source == location else models


def is_hub_id(location: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location, re.ASCII) is not None


def is_gguf(location: str) -> bool:
    """Whether it names a GGUF model: a file, `owner/repo:TAG`, or one in Ollama's store."""
    if is_there(location):
        path = Path(location).expanduser()
        return path.is_file() and (path.suffix == ".gguf" or _starts_with(path, b"GGUF"))
    repo, _, tag = location.partition(":")
    return location.endswith(".gguf") or bool(
        (tag and is_hub_id(repo)) or ollama_manifest(location)
    )


def ollama_manifest(name: str) -> Path | None:
    """Of `[[HOST/]NAMESPACE/]MODEL[:TAG]`, if Ollama has pulled it."""
    model, _, tag = name.partition(":")
    if not re.fullmatch(r"(\w[\w.-]*/){0,2}\w[\w.-]*(:\w[\w.-]*)?", name) or (
        is_hub_id(model) and not tag
    ):
        return None
    *place, model = model.split("/")
    place = [*["registry.ollama.ai", "library"][: 2 - len(place)], *place]
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [chosen] if chosen else ["~/.ollama/models", "/usr/share/ollama/.ollama/models"]
    paths = (Path(store, "manifests", *place, model, tag or "latest") for store in stores)
    return next((path.expanduser() for path in paths if is_there(str(path))), None)


def _starts_with(path: Path, magic: bytes) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(magic)) == magic
    return False


def is_there(text: str) -> bool:
    """Whether a file or folder has this name. Any text may be asked about."""
    try:
        return Path(text).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a name, or the home of no user
        return False


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise ChituError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ChituError(f"{path}, line {line}: not UTF-8; save it as UTF-8") from None
    if "\0" in text:  # UTF-16 with no byte-order mark passes for UTF-8
        raise ChituError(f"{path} has NUL bytes, so it is not UTF-8 text; save it as UTF-8")
    return text


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    # Web pages have them for spaces, and YAML would take one as a letter of a key or value.
    if found := re.search(r"^[ -]*([\w./-]+: *)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        raise ChituError(f"{path}, line {line}: it has a no-break space; type a plain one")
    try:
        root = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line, cause = _fault(text, error)
        raise ChituError(f"{path}, line {line}: not valid YAML: {cause}") from None
    except yaml.YAMLError:
        raise ChituError(f"{path} is not valid YAML: it has control characters") from None
    if root is None or root.tag.endswith(":null"):
        but = " but for comments" if "#" in text else ""
        raise ChituError(f"{path} is empty{but}; it must hold lines of `key: value`")
    if not isinstance(root, yaml.MappingNode):
        raise ChituError(f"{path} must hold lines of `key: value`")
    return _mapping(root, path)


def _fault(text: str, error: yaml.MarkedYAMLError) -> tuple[int, str | None]:
    """The line and the cause. The parser does not say which character it could not take."""
    mark = error.problem_mark
    line, column = (mark.line, mark.column) if mark else (0, 0)
    written = "".join(text.splitlines()[line : line + 1])
    if re.match(r" *\t", written) or written[column:].startswith("\t"):
        return line + 1, "it has a tab, where YAML takes only spaces"
    if written.startswith("```"):
        return line + 1, "``` is Markdown's fence; remove it"
    return line + 1, error.problem


def _mapping(node: yaml.MappingNode, path: Path) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in node.value:
        if (name := str(key.value)) in content:
            raise ChituError(f"{path}, line {key.start_mark.line + 1}: {name} is set twice")
        content[name] = _content(value, path)
    merged = content.pop("<<", {})  # YAML's way to include one anchored mapping, or a list of them
    for base in merged if isinstance(merged, list) else [merged]:
        content = base | content
    return content


def _content(node: yaml.Node, path: Path) -> Any:
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, path)
    if isinstance(node, yaml.SequenceNode):
        return [_content(item, path) for item in node.value]
    return None if node.tag.endswith(":null") else node.value


def unquote(text: str) -> str:
    """Drops the quotes that Hydra's users put around awkward values."""
    return text[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text) else text


def parse_value(text: str) -> Any:
    """Reads `[1,2]` and `{key:a,priority:2}`, spaced or not. Raises ValueError if malformed."""
    if not text.startswith(("[", "{")):
        return unquote(text)
    # A token is a bracket, a comma, a field's name with its colon, a quoted value or a bare one.
    # The scheme of a URL is no field's name.
    pattern = (
        r"""[][{},]|(?<=[{,])\s*["']?\w[\w./-]*["']?\s*:(?!//)|\s*"[^"]*"|\s*'[^']*'|[^][{},]+"""
    )
    tokens = deque(filter(None, map(str.strip, re.findall(pattern, text))))
    try:
        value = _parse(tokens)
    except IndexError:
        raise ValueError("a bracket is not closed") from None
    if tokens:
        raise ValueError("text follows the last bracket")
    return value


def _parse(tokens: deque[str]) -> Any:
    first = tokens.popleft()
    if first in ("]", "}", ","):
        raise ValueError(f"a value is missing before {first!r}")
    if first not in ("[", "{"):
        return unquote(first)
    closer = "]" if first == "[" else "}"
    items = []
    while tokens[0] != closer:
        name = unquote(tokens.popleft().rstrip(": ")) if first == "{" else ""
        if first == "[" and tokens[0].endswith(":") and tokens[1][0] not in "[]{},":
            tokens.appendleft(tokens.popleft() + tokens.popleft())  # as in HOST:PORT
        items.append((name, _parse(tokens)))
        if tokens[0] != closer and tokens.popleft() != ",":
            raise ValueError("a comma is missing")
    tokens.popleft()
    return dict(items) if first == "{" else [value for _, value in items]
