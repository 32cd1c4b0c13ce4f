"""Hydra's part: merges a config file with the groups that it lists, and resolves `${…}`."""

import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from chitu.config.convert import convert
from chitu.config.schema import Config, ModelConfig, closest
from chitu.errors import ChituError

# MERGED chitu.config.syntax
# Reads users' files and command-line values, leaving every scalar as the text that was typed.
#
# Only the schema knows whether `1e5` is a number or an API key, so `convert` gives text its type.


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
    pattern = r"""[][{},]|(?<=[{,])\s*["']?\w+["']?\s*:(?!//)|\s*"[^"]*"|\s*'[^']*'|[^][{},]+"""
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
        items.append((name, _parse(tokens)))
        if tokens[0] != closer and tokens.popleft() != ",":
            raise ValueError("a comma is missing")
    tokens.popleft()
    return dict(items) if first == "{" else [value for _, value in items]


# MERGED chitu.config.presets
# The models that can be chosen by name.

FOLDER = Path(__file__).with_name("models")


def preset_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


def presets() -> dict[str, ModelConfig]:
    """Every preset by name. `auto` is among them, with no source and no architecture."""
    return {
        name: convert(read_yaml(FOLDER / f"{name}.yaml"), ModelConfig, "models")
        for name in preset_names()
    }


def unknown_preset(name: str, known: Collection[str]) -> ChituError:
    guess = "".join(f" Did you mean {match}?" for match in closest(Path(name).name, known))
    return ChituError(
        f"there is no preset {name}.{guess} The presets are {', '.join(known)}. "
        "For any other checkpoint, give its folder or Hub id"
    )


# MERGED chitu.config.files
# Hydra's part: merges a config file with the groups that it lists, and resolves `${…}`.

# Hydra's public `compose` claims a process-wide singleton, which a program that embeds the LLM
# class may be using for its own config. The loader beneath it does not.


BUILT_IN = Path(__file__).with_name("serve_config.yaml")
GROUPS = ("models", "benchmark", "request")


class _UsersFolder(FileConfigSource):
    """Reads presets and included files by the rules of the config file itself."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        header = self._get_header_dict(read_text(file))
        content = OmegaConf.create(read_yaml(file))
        return ConfigResult(self.provider, self.full_path(), content, header)


def load_tree(
    file: Path, folder: Path | None, choices: Mapping[str, str], values: Sequence[tuple[str, Any]]
) -> Any:
    """The file as plain dicts and lists, with these choices of groups and then these values.

    Groups are looked up in `folder` first, then among the built-in ones.
    """
    try:
        tree = _compose(file, folder, choices)
        for key, value in values:
            OmegaConf.update(tree, key, _escape(value), force_add=True)
        return OmegaConf.to_container(tree, resolve=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error.__cause__ or error).partition("\n\n")[0].split())
        raise ChituError(f"cannot compose {file.name}: {reason}") from None
    except RecursionError:
        raise ChituError(f"{file} includes itself; give it another name") from None


def _compose(file: Path, folder: Path | None, choices: Mapping[str, str]) -> DictConfig:
    name = _register(file)
    search_path = create_config_search_path(f"file://{BUILT_IN.parent}")
    if folder:
        search_path.prepend("user", f"file://{folder}")
    loader = ConfigLoaderImpl(search_path)
    if folder:
        loader.repository.sources[0] = _UsersFolder("user", f"file://{folder}")
    overrides = [
        f"{group}={QuotedString(choice, Quote.single).with_quotes()}"
        for group, choice in choices.items()
    ]
    try:
        tree = loader.load_configuration(name, ["hydra.job.name=chitu", *overrides], RunMode.RUN)
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        if group not in GROUPS:
            raise
        known = loader.get_group_options(group, ObjectType.CONFIG)
        if group == "models":
            raise unknown_preset(choice, known) from None
        raise ChituError(f"{group} must be {' or '.join(known)}, not {choice!r}") from None
    OmegaConf.set_struct(tree, False)
    del tree["hydra"]
    return tree


def _register(file: Path) -> str:
    """Hands Hydra the file under a new name, as we read it: its own reader retypes values."""
    content = read_yaml(file)
    listed = content.get("defaults") or read_yaml(BUILT_IN)["defaults"]
    if not isinstance(listed, list):
        raise ChituError(f"{file}: defaults must be a list, as in `- models: Qwen3-8B`")
    # Operators' files name the rules as a Hydra callback. Here they run on every config.
    defaults = [item for item in listed if item != {"hydra/callbacks": ["serve_config_rules"]}]
    content["defaults"] = defaults if "_self_" in defaults else [*defaults, "_self_"]
    store = ConfigStore.instance()
    if "serve_config_schema" in defaults:
        schema = msgspec.json.decode(msgspec.json.encode(Config()))
        for group in GROUPS:
            del schema[group]  # or its defaults would overwrite the chosen preset
        store.store(name="serve_config_schema", node=schema)
    name = "the config file"  # as Hydra's messages will call it
    store.store(name=name, node=content)
    return name


def _escape(value: Any) -> Any:
    """Keeps OmegaConf from reading a `${` in a value as a reference."""
    if isinstance(value, Mapping):
        return {name: _escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    if isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value
