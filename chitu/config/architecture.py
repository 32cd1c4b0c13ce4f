"""A model's dimensions, before any weights are at hand."""

from typing import Any

from chitu.config.checkpoint import fetch_metadata, read_architecture
from chitu.config.miniature import shrink
from chitu.config.schema import Config


def architecture_at_hand(config: Config) -> dict[str, Any]:
    """The preset's dimensions, or else config.json: no weights are downloaded for it."""
    models = config.models
    if config.skip_preprocess:
        return read_architecture(fetch_metadata(models.location))
    architecture = models.architecture
    if models.ckpt_dir or not architecture:
        architecture = read_architecture(fetch_metadata(models.location))
    return shrink(architecture) if config.debug.miniature else architecture


def describe(architecture: dict[str, Any]) -> dict[str, str]:
    """As facts for processes to compare."""
    return {f"config.json's {key}": str(value) for key, value in architecture.items()}
