"""The model families, by config.json's model_type."""

from typing import Any

from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.builder import Target
from chitu.models.deepseek import deepseek_v3, deepseek_v32, glm_moe_dsa
from chitu.models.deepseek_v4 import deepseek_v4
from chitu.models.granite import granitemoe
from chitu.models.llama import llama, mistral, mixtral
from chitu.models.qwen import qwen2, qwen3, qwen3_moe
from chitu.models.qwen3_5 import qwen3_5, qwen3_5_moe

FAMILIES = {
    family.__name__: family
    for family in (
        *(llama, mistral, mixtral, granitemoe),
        *(qwen2, qwen3, qwen3_moe, qwen3_5, qwen3_5_moe),
        *(deepseek_v3, deepseek_v32, deepseek_v4, glm_moe_dsa),
    )
} | {"qwen3_5_text": qwen3_5, "qwen3_5_moe_text": qwen3_5_moe}


def build_model(architecture: dict[str, Any], target: Target) -> Decoder:
    """The model that a config.json describes, with its weights declared but not yet there."""
    family = target.settings.models.type or str(architecture.get("model_type"))
    if family not in FAMILIES:
        raise ChituError(f"the model type {family} is not one of {', '.join(FAMILIES)}")
    return FAMILIES[family](architecture, target)
