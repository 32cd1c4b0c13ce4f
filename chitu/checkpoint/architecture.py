"""A model's config.json, before any weights are at hand."""

from typing import Any

from chitu.checkpoint.hf import fetch_metadata, read_architecture
from chitu.config.schema import Config

MINIATURE_LAYERS = 8


def architecture_at_hand(config: Config) -> dict[str, Any]:
    """The preset's dimensions, or else config.json: no weights are downloaded for it."""
    models = config.models
    if config.skip_preprocess:
        return read_architecture(fetch_metadata(models.location))
    architecture = models.architecture
    if models.ckpt_dir or not architecture:
        architecture = read_architecture(fetch_metadata(models.location))
    return _as_miniature(architecture) if config.debug.miniature else architecture


def describe(architecture: dict[str, Any]) -> dict[str, str]:
    """As facts for processes to compare."""
    return {f"config.json's {key}": str(value) for key, value in architecture.items()}


def _as_miniature(architecture: dict[str, Any]) -> dict[str, Any]:
    """Only marks it. The family knows which dimensions to shrink, and does so when it is built."""
    marked = architecture | {"miniature": True}
    quantization = architecture.get("quantization_config") or {}
    if exclude := quantization.get("exclude"):
        # A rule for the MTP layer names it by its number, which is the number of layers.
        old = f"layers.{architecture.get('num_hidden_layers')}."
        renumbered = [entry.replace(old, f"layers.{MINIATURE_LAYERS}.") for entry in exclude]
        marked["quantization_config"] = quantization | {"exclude": renumbered}
    return marked
