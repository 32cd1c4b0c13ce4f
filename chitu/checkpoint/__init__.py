"""Finds the checkpoint and the architecture that the settings name, without torch.

Only this package opens a checkpoint's files. A new kind of checkpoint is a subclass of
`Checkpoint` in a file of its own, and a line in `open_checkpoint`.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from chitu.checkpoint.base import Checkpoint
from chitu.checkpoint.hf import HFCheckpoint, local_weight_files, read_config_file, with_infinities
from chitu.config.schema import Config
from chitu.config.sources import is_gguf
from chitu.errors import ChituError
from chitu.utils.paths import expand_home

MINIATURE_LAYERS = 8


def open_checkpoint(location: str, load_format: str = "auto") -> Checkpoint:
    """`location` is a folder, a Hub id or a GGUF model. Weights are fetched when asked for."""
    if is_gguf(location):
        from chitu.checkpoint.gguf import GGUFCheckpoint  # it imports numpy, which is slow

        if load_format != "auto":
            raise ChituError(f"{location} is a GGUF model: leave models.load_format unset")
        return GGUFCheckpoint(location)
    return HFCheckpoint(location, load_format)


def architecture_at_hand(config: Config) -> dict[str, Any]:
    """The preset's dimensions, or else config.json: no weights are downloaded for it."""
    models = config.models
    if config.skip_preprocess:
        return open_checkpoint(models.location).config()
    architecture: dict[str, Any] = with_infinities(models.architecture)
    if models.ckpt_dir or not architecture:
        architecture = open_checkpoint(models.location).config()
    return _as_miniature(architecture) if config.debug.miniature else architecture


def architecture_to_plan(config: Config) -> dict[str, Any]:
    """A plan needs no other file, so its model may also be a config.json by itself."""
    file = expand_home(config.models.location)
    is_config = file.suffix == ".json" and file.is_file()
    return read_config_file(file) if is_config else architecture_at_hand(config)


def weight_files_at_hand(config: Config) -> list[Path]:
    """Those that the model will be loaded from, if they are all on this machine already."""
    models, debug = config.models, config.debug
    if debug.skip_model_load or debug.miniature:
        return []
    with suppress(ChituError, OSError):  # opening the checkpoint meets the same fault
        if is_gguf(models.location):
            from chitu.checkpoint.gguf.files import local_files  # it imports numpy, which is slow

            return [file.fetch() for file in local_files(models.location) or []]
        files = local_weight_files(models.location, models.load_format)
        return files if all(file.is_file() for file in files) else []
    return []


def describe(architecture: dict[str, Any]) -> dict[str, str]:
    """As facts for processes to compare."""
    return {f"config.json's {key}": str(value) for key, value in architecture.items()}


def _as_miniature(architecture: dict[str, Any]) -> dict[str, Any]:
    """Only marks it. The family knows which dimensions to shrink, and does so when it is built."""
    marked = architecture | {"miniature": True}
    if "gguf" in architecture:
        raise ChituError("a GGUF model has no miniature: use its preset or its Hub id")
    quantization = architecture.get("quantization_config") or {}
    if exclude := quantization.get("exclude"):
        # A rule for the MTP layer names it by its number, which is the number of layers.
        old = f"layers.{architecture.get('num_hidden_layers')}."
        renumbered = [entry.replace(old, f"layers.{MINIATURE_LAYERS}.") for entry in exclude]
        marked["quantization_config"] = quantization | {"exclude": renumbered}
    return marked
