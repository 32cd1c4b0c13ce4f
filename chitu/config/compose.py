"""Makes a checked Config from command-line overrides, or from Python keywords."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chitu.checkpoint.hf import is_hub_id, is_there
from chitu.compat.translation import read_keywords
from chitu.config.convert import convert
from chitu.config.rules import apply_rules, routing_on_serve_port
from chitu.config.schema import Config, settings
from chitu.config.sources import (
    BUILT_IN,
    GROUPS,
    load_tree,
    parse_value,
    preset_names,
    read_yaml,
    unquote,
)
from chitu.errors import ChituError

# MERGED chitu.config.compose
# Makes a checked Config from command-line overrides, or from Python keywords.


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
    choices = {key: value for key, value in (first or {}).items() if key in GROUPS}
    values = [(key, value) for key, value in (first or {}).items() if key not in GROUPS]
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise ChituError(f"{override!r} is not of the form key=value, as in infer.max_reqs=64")
        name = key.lstrip("+")  # Hydra's mark for a key that the file lacks
        if name in GROUPS:
            choices[key] = unquote(text)
            continue
        try:
            values.append((name, unquote(text) if name in text_keys else parse_value(text)))
        except ValueError as error:
            raise ChituError(f"cannot read the value of {name}: {error}") from None
    return _build(_find_file(folder, config_name), folder, choices, values)


def config_for(model: str | Path, **overrides: Any) -> Config:
    """`model` is a preset, a folder or a Hub id.

    An override is a dotted key, a section given as a dict, or a last name that only one key has:
    `**{"infer.max_reqs": 4}`, `infer={"max_reqs": 4}` and `max_reqs=4` are the same. So is
    vLLM's `max_num_seqs=4`, through the table of flags.
    """
    translation, own = read_keywords(overrides)
    if "models" in translation.values:
        raise ChituError("the model is named twice; give it as the first argument alone")
    choices = {"models": str(model)}
    config = translation.compose(lambda v: _build(BUILT_IN, None, choices, [*v.items(), *own]))
    translation.log_notes()
    return config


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
    config = convert(load_tree(file, folder, choices, values), Config)
    # Only an override counts as asking: operators' files spell out every default.
    return apply_rules(routing_on_serve_port(config) if "serve.port" in dict(values) else config)


def _is_checkpoint(model: str, folder: Path | None) -> bool:
    """A preset wins over a folder of the same name."""
    if not model:
        raise ChituError("the model's name is empty: give a preset, a folder or a Hub id")
    if model in preset_names() or (folder and is_there(f"{folder}/models/{model}.yaml")):
        return False
    if is_there(model) or is_hub_id(model):
        return True
    if "/" in model:
        raise ChituError(f"there is no folder {model}")
    return False  # Hydra then lists the presets, the user's own among them


def _folder(config_dir: str | Path | None) -> Path | None:
    return Path(config_dir).expanduser().absolute() if config_dir else None


def _find_file(folder: Path | None, name: str) -> Path:
    if folder and not folder.is_dir():
        raise ChituError(f"--config-dir must be a folder, and {folder} is not")
    if not folder and name == BUILT_IN.stem:
        return BUILT_IN
    base = folder or Path.cwd()
    for file in (base / f"{name}.yaml", base / f"{name}.yml", base / name):
        if file.is_file():
            return file
    if name == BUILT_IN.stem and any((base / group).is_dir() for group in GROUPS):
        return BUILT_IN  # the folder only adds presets
    found = ", ".join(sorted(file.stem for file in base.glob("*.y*ml"))) or "none"
    raise ChituError(f"{base} has no config {name}; choose with --config-name (found: {found})")
