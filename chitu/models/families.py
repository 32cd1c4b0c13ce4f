"""The model families, by config.json's model_type."""

from typing import Any

from chitu.errors import ChituError
from chitu.models.decoder import Decoder
from chitu.models.llama import llama, mistral
from chitu.models.qwen import qwen2, qwen3
from chitu.ops.interface import Ops

FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}


def build_model(config: dict[str, Any], ops: Ops, family: str | None = None) -> Decoder:
    """The model that a config.json describes, with its weights declared but not yet there."""
    family = family or str(config.get("model_type"))
    if family not in FAMILIES:
        raise ChituError(f"the model type {family} is not one of {', '.join(FAMILIES)}")
    if config.get("quantization_config"):
        raise ChituError("quantised checkpoints are not supported: use the model's float weights")
    return FAMILIES[family](config, ops)
