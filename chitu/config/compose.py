"""Makes a checked Config. Hydra merges a config file with its groups, and resolves `${…}`."""

import builtins
import re
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import hydra
import msgspec
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from chitu.config.convert import convert
from chitu.config.rules import apply_rules, routing_on_serve_port
from chitu.config.schema import Config, closest, settings
from chitu.config.sources import (
    BUILT_IN,
    is_gguf,
    is_hub_id,
    is_there,
    parse_value,
    preset_names,
    read_text,
    read_yaml,
    unquote,
    with_usual_draft,
)
from chitu.errors import ChituError
from chitu.utils.paths import expand_home

_GROUPS = ("models", "benchmark", "request")
_HYDRA_LOCK = threading.Lock()  # Hydra keeps its state in singletons


def compose_config(
    overrides: Sequence[str] = (),
    config_dir: str | Path | None = None,
    config_name: str = BUILT_IN.stem,
    first: Mapping[str, Any] | None = None,
) -> Config:
    """Each override is `key=value` or `group=choice`. Later ones win, and `first` is first.

    The choice of `models` may also be a folder or a Hub id.
    """
    folder = _folder(config_dir)
    text_keys = {key for key, (kind, _) in settings(Config()).items() if kind in (str, str | None)}
    choices = {key: value for key, value in (first or {}).items() if key in _GROUPS}
    values = [(key, value) for key, value in (first or {}).items() if key not in _GROUPS]
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise ChituError(f"{override!r} is not of the form key=value, as in infer.max_reqs=64")
        name = key.lstrip("+")  # Hydra's mark for a key that the file lacks
        if name in _GROUPS:
            choices[key] = unquote(text)
            continue
        try:
            values.append((name, unquote(text) if name in text_keys else parse_value(text)))
        except ValueError as error:
            raise ChituError(f"cannot read the value of {name}: {error}") from None
    return _build(_find_file(folder, config_name), folder, choices, values)


def compose_keywords(model: str, values: Sequence[tuple[str, Any]]) -> Config:
    """`model` is a preset, a folder or a Hub id, and `values` are Python's, by dotted key."""
    return _build(BUILT_IN, None, {"models": model}, values)


def file_names_model(config_dir: str | Path | None, config_name: str) -> bool:
    """Whether the user's config file chooses a model, or includes a file that may."""
    if (file := _find_file(_folder(config_dir), config_name)) == BUILT_IN:
        return False
    content = read_yaml(file)
    section, listed = content.get("models") or {}, content.get("defaults") or []
    included = {item for item in listed if isinstance(item, str)} - {
        "_self_",
        "serve_config_schema",
    }
    chosen = any("models" in key for item in listed if isinstance(item, dict) for key in item)
    return bool(included or chosen or section.get("ckpt_dir") or section.get("source"))


def _build(
    file: Path, folder: Path | None, choices: Mapping[str, str], values: Sequence[tuple[str, Any]]
) -> Config:
    for group, model in choices.items():
        if group.lstrip("+") == "models" and _is_checkpoint(model, folder):
            choices, values = {**choices, group: "auto"}, [("models.ckpt_dir", model), *values]
    config = convert(_load_tree(file, folder, choices, values), Config)
    config = replace(config, models=with_usual_draft(config.models))
    # Only an override counts as asking: operators' files spell out every default.
    return apply_rules(routing_on_serve_port(config) if "serve.port" in dict(values) else config)


def _is_checkpoint(model: str, folder: Path | None) -> bool:
    """A preset wins over a folder of the same name."""
    if not model:
        raise ChituError("the model's name is empty: give a preset, a folder or a Hub id")
    if model in preset_names() or (folder and is_there(f"{folder}/models/{model}.yaml")):
        return False
    if is_there(model) or is_hub_id(model) or is_gguf(model):
        return True
    if model.startswith("hf.co/"):
        raise ChituError(f"{model} is not in Ollama's store: drop hf.co/ to fetch it from the Hub")
    if "/" in model:
        expand_home(model)  # which may name a nearer cause
        raise ChituError(f"there is no folder {model}")
    if ":" in model:
        raise ChituError(f"{model} is not in Ollama's store: pull it, or set OLLAMA_MODELS")
    return False  # Hydra then lists the presets, the user's own among them


def _folder(config_dir: str | Path | None) -> Path | None:
    return expand_home(config_dir).absolute() if config_dir else None


def _find_file(folder: Path | None, name: str) -> Path:
    if folder and not folder.is_dir():
        raise ChituError(f"--config-dir must be a folder, and {folder} is not")
    if not folder and name == BUILT_IN.stem:
        return BUILT_IN
    base = folder or Path.cwd()
    for file in (base / f"{name}.yaml", base / f"{name}.yml", base / name):
        if file.is_file():
            return file
    if name == BUILT_IN.stem and any((base / group).is_dir() for group in _GROUPS):
        return BUILT_IN  # the folder only adds presets
    found = ", ".join(sorted(file.stem for file in base.glob("*.y*ml"))) or "none"
    raise ChituError(f"{base} has no config {name}; choose with --config-name (found: {found})")


def _load_tree(
    file: Path, folder: Path | None, choices: Mapping[str, str], values: Sequence[tuple[str, Any]]
) -> Any:
    """The file as plain dicts and lists, with these choices of groups and then these values."""
    try:
        tree = _compose(file, folder, choices)
        OmegaConf.set_struct(tree, False)
        for key, value in values:
            OmegaConf.update(tree, key, _escape(value), force_add=True)
        return OmegaConf.to_container(tree, resolve=True)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        reason = " ".join(str(error.__cause__ or error).partition("\n\n")[0].split())
        raise ChituError(f"cannot compose {file.name}: {reason}") from None
    except RecursionError:
        raise ChituError(f"{file} includes itself; give it another name") from None


def _compose(file: Path, folder: Path | None, choices: Mapping[str, str]) -> DictConfig:
    """Groups are looked up in `folder` first, then built in, then on the file's searchpath."""
    content = read_yaml(file)
    folders = [f"chitu://{each}" for each in (folder, BUILT_IN.parent) if each]
    folders += OmegaConf.select(OmegaConf.create([content.get("hydra")]), "0.searchpath") or []
    overrides = [f"{group}={_quoted(choice)}" for group, choice in choices.items()]
    try:
        with _own_hydra():
            searchpath = f"hydra.searchpath=[{','.join(map(_quoted, folders))}]"
            return hydra.compose(_store(file, content), [searchpath, *overrides])
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        if group not in _GROUPS:
            raise
        known = error.options or []
        if group != "models":
            raise ChituError(f"{group} must be {' or '.join(known)}, not {choice!r}") from None
        guess = "".join(f" Did you mean {match}?" for match in closest(Path(choice).name, known))
        raise ChituError(
            f"there is no preset {choice}.{guess} The presets are {', '.join(known)}. "
            "For any other checkpoint, give its folder or Hub id"
        ) from None


@contextmanager
def _own_hydra() -> Iterator[None]:
    """A program that embeds the LLM class may use Hydra too, so its state is put back after."""
    with _HYDRA_LOCK:
        theirs, their_version = GlobalHydra.instance().hydra, VersionBase.instance().version_base
        Plugins.instance().register(_YamlFolder)
        GlobalHydra.instance().clear()
        try:
            # Operators' files are written to 1.1's rules, as `# @package _group_` is.
            with warnings.catch_warnings(action="ignore"):  # that 1.4 will drop them
                hydra.initialize(config_path=None, job_name="chitu", version_base="1.1")
            yield
        finally:
            GlobalHydra.instance().hydra = theirs
            VersionBase.instance().version_base = their_version


class _YamlFolder(ConfigSource):
    """As Hydra's file://, but through `read_yaml`: Hydra's reader makes 1.1 of the name 1.10."""

    @staticmethod
    def scheme() -> str:
        return "chitu"

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return Path(self.path, config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return is_there(str(self._file(config_path)))

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        return sorted(file.stem for file in Path(self.path, config_path).glob("*.yaml"))

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        package = re.match(r"(?:\s*#\s*@.*\n)*?\s*#\s*@package +(\S+)", read_text(file))
        header = {"package": package[1] if package else None}
        return ConfigResult(
            self.provider, self.full_path(), OmegaConf.create(read_yaml(file)), header
        )

    def _file(self, name: str) -> Path:
        return Path(self.path, name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")


def _store(file: Path, content: dict[str, Any]) -> str:
    """Gives Hydra the file with its defaults list completed, and returns its name there."""
    listed = content.get("defaults") or read_yaml(BUILT_IN)["defaults"]
    if not isinstance(listed, list):
        raise ChituError(f"{file}: defaults must be a list, as in `- models: Qwen3-8B`")
    # Operators' files name the rules as a Hydra callback. Here they run on every config.
    defaults = [item for item in listed if item != {"hydra/callbacks": ["serve_config_rules"]}]
    content["defaults"] = defaults if "_self_" in defaults else [*defaults, "_self_"]
    store = ConfigStore.instance()
    if "serve_config_schema" in defaults:
        schema = msgspec.json.decode(msgspec.json.encode(Config()))
        for group in _GROUPS:
            del schema[group]  # or its defaults would overwrite the chosen preset
        store.store(name="serve_config_schema", node=schema)
    name = "the config file"  # as Hydra's messages will call it
    store.store(name=name, node=content)
    return name


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _escape(value: Any) -> Any:
    """Keeps OmegaConf from reading a `${` in a value as a reference."""
    if isinstance(value, Mapping):
        return {name: _escape(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    if isinstance(value, str | Path):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))
    return value
