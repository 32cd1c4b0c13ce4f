"""Hydra's part: merges a config file with the groups that it lists, and resolves `${…}`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

# Hydra's public `compose` claims a process-wide singleton, which a program that embeds the LLM
# class may be using for its own config. The loader beneath it does not.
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

from chitu.config.presets import unknown_preset
from chitu.config.schema import Config
from chitu.config.syntax import read_text, read_yaml
from chitu.errors import ChituError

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
