"""The model families, by config.json's model_type."""

from typing import Any

from chitu.errors import ChituError
from chitu.models.builder import Target
from chitu.models.decoder import Decoder
from chitu.models.deepseek import deepseek_v3
from chitu.models.granite import granitemoe
from chitu.models.llama import llama, mistral, mixtral
from chitu.models.qwen import qwen2, qwen3, qwen3_moe

FAMILIES = {
    family.__name__: family
    for family in (llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, granitemoe, deepseek_v3)
}


def build_model(architecture: dict[str, Any], target: Target) -> Decoder:
    """The model that a config.json describes, with its weights declared but not yet there."""
    family = target.settings.models.type or str(architecture.get("model_type"))
    if family not in FAMILIES:
        raise ChituError(f"the model type {family} is not one of {', '.join(FAMILIES)}")
    return FAMILIES[family](architecture, target)
