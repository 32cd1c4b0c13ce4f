"""A model's dimensions, before any weights are at hand."""

from typing import Any

from chitu.checkpoint.hf import fetch_metadata, read_architecture
from chitu.config.schema import Config

# MERGED chitu.config.miniature
# Shrinks an architecture to toy size, and keeps its kinds of layer and its number format.

# They divide by 8, so that a miniature can be cut as its model is.
SIZES = {
    "vocab_size": 320,  # bytes, and a few special tokens
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "head_dim": 32,
    "moe_intermediate_size": 256,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "n_routed_experts": 16,
    "num_experts": 16,
    "num_local_experts": 8,
    "shared_expert_intermediate_size": 256,
    "index_head_dim": 32,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "o_groups": 8,
    "o_lora_rank": 32,
}
CAPS = {
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "max_window_layers": 4,
    "sliding_window": 64,
    "index_topk": 32,
    "index_n_heads": 32,
    "num_hash_layers": 1,
}


def shrink(architecture: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in architecture.items() if value}
    small = architecture | {key: size for key, size in SIZES.items() if key in given}
    small |= {key: min(cap, given[key]) for key, cap in CAPS.items() if key in given}
    layers, heads = SIZES["num_hidden_layers"], given.get("num_attention_heads")
    small["num_key_value_heads"] = 8 if given.get("num_key_value_heads", heads) == heads else 2
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := given.get(key):
            small[key] = [kinds[i * (len(kinds) - 1) // (layers - 1)] for i in range(layers)]
    if ratios := given.get("compress_ratios"):
        small["compress_ratios"] = ratios[:layers] + ratios[given["num_hidden_layers"] :]
    if exclude := given.get("quantization_config", {}).get("exclude"):
        # A rule for the MTP layer names it by its number.
        old, new = f"layers.{given['num_hidden_layers']}.", f"layers.{layers}."
        renumbered = [entry.replace(old, new) for entry in exclude]
        small["quantization_config"] = given["quantization_config"] | {"exclude": renumbered}
    return small


# MERGED chitu.config.architecture
# A model's dimensions, before any weights are at hand.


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
