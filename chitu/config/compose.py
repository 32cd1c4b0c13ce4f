"""Makes a checked Config from command-line overrides, or from Python keywords."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chitu.config.checkpoint import is_hub_id
from chitu.config.convert import convert
from chitu.config.files import BUILT_IN, GROUPS, load_tree
from chitu.config.keys import keys_ending_in, settings
from chitu.config.presets import preset_names, unknown_preset
from chitu.config.roles import routing_on_serve_port
from chitu.config.rules import apply_rules
from chitu.config.schema import Config
from chitu.config.syntax import parse_value, unquote
from chitu.errors import ChituError


def compose_config(
    overrides: Sequence[str] = (),
    config_dir: str | Path | None = None,
    config_name: str = BUILT_IN.stem,
    first: Mapping[str, Any] | None = None,
) -> Config:
    """Each override is `key=value` or `group=choice`. Later ones win, and `first` is first."""
    folder = Path(config_dir).expanduser().absolute() if config_dir else None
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
    `**{"infer.max_reqs": 4}`, `infer={"max_reqs": 4}` and `max_reqs=4` are the same.
    """
    values = [(_full_key(name), value) for name, value in overrides.items()]
    if model in preset_names():
        return _build(BUILT_IN, None, {"models": str(model)}, values)
    if not Path(model).expanduser().exists() and not is_hub_id(str(model)):
        if Path(model).name == model:
            raise unknown_preset(str(model), preset_names())
        raise ChituError(f"there is no folder {model}")
    return _build(BUILT_IN, None, {"models": "auto"}, [("models.ckpt_dir", model), *values])


def _build(
    file: Path, folder: Path | None, choices: Mapping[str, str], values: Sequence[tuple[str, Any]]
) -> Config:
    config = convert(load_tree(file, folder, choices, values), Config)
    # Only an override counts as asking: operators' files spell out every default.
    return apply_rules(routing_on_serve_port(config) if "serve.port" in dict(values) else config)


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


def _full_key(name: str) -> str:
    keys = keys_ending_in(name)
    keys = [key for key in keys if not key.startswith("dp_config.")] or keys  # it repeats names
    if len(keys) > 1 and name not in keys:
        raise ChituError(f"{name} is ambiguous; write {' or '.join(keys)}")
    return keys[0] if len(keys) == 1 else name
