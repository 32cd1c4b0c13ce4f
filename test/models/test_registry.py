"""What is said of a model that no family builds."""

import pytest

from chitu.errors import ChituError
from chitu.models.registry import find_family, nearest

KNOWN = [
    *("deepseek_v3", "deepseek_v4", "gemma2", "gemma3", "gemma3_text", "gemma4", "glm4_moe"),
    *("glm4_moe_lite", "gpt2", "gpt_oss", "granite", "granitemoe", "lfm2", "llama", "ministral3"),
    *("mistral", "mistral3", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next"),
]
NEAREST = {
    "gemma3n": "gemma3",
    "gemma": "gemma2",
    "recurrent_gemma": "gemma2",
    "phi": "phi3",
    "phimoe": "phi3",
    "olmo2": "olmo3",
    "qwen2_moe": "qwen2",
    "Qwen3-MoE": "qwen3_moe",
    "deepseek_v2": "deepseek_v3",
    "glm4": "glm4_moe",
    "granitemoeshared": "granitemoe",
    "lfm2_moe": "lfm2",
    "llama4": "llama",
    "lama": "llama",
    "ministral": "ministral3",
    **dict.fromkeys(["t5", "bert", "mamba", "jamba", "dolphin", "opt", "minimax", "falcon"]),
}


def test_the_nearest_family():
    assert {name: nearest(name, KNOWN) for name in NEAREST} == NEAREST


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"model_type": "t5"}, r"t5 is not one of [^.]*\. To add a family, see docs/"),
        ({"model_type": "llava", "text_model_type": "qwen2"}, "nearest family is qwen2"),
        ({"model_type": "gemma3", "text_model_type": "t5"}, "inside gemma3, the model type t5 is"),
        ({"model_type": "qwen2moe", "gguf": {}}, "GGUF architecture .* nearest family is qwen2"),
        ({"model_type": ["llama"]}, "is not one of"),
        ({}, "has no model_type"),
    ],
)
def test_a_refusal_and_the_setting_that_overrides_it(architecture, message):
    with pytest.raises(ChituError, match=message):
        find_family(architecture)
    assert find_family(architecture, "qwen3").model_types == ("qwen3",)
