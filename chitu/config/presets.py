"""The models that can be chosen by name."""

from collections.abc import Collection
from pathlib import Path

from chitu.config.convert import convert
from chitu.config.keys import closest
from chitu.config.schema import ModelConfig
from chitu.config.syntax import read_yaml
from chitu.errors import ChituError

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
