"""Tiny random checkpoints, saved by transformers, with a byte tokenizer and a chat template."""

import json
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from support.single_req import with_configured_eps

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "qwen2": {},
    "qwen3": {"head_dim": 48, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "qwen3_moe": {
        "head_dim": 48,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 72,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "intermediate_size": 56,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "q_lora_rank": 64,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 24,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 8.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
}
INDEX = {"index_topk": 8, "index_n_heads": 32, "index_head_dim": 32}  # fewer heads give ties
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
FAMILIES |= {
    "deepseek_v32": FAMILIES["deepseek_v3"] | INDEX,
    "glm_moe_dsa": FAMILIES["deepseek_v3"]
    | INDEX
    | {
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    "smollm3": {"num_hidden_layers": 4, "intermediate_size": 128, "no_rope_layers": [1, 0, 1, 0]},
    "gemma3_text": {
        "num_hidden_layers": 4,
        "intermediate_size": 128,
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "sliding_window": 20,
        "layer_types": [*["sliding_attention"] * 2, "full_attention", "sliding_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1000.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100000.0},
        },
    },
    "gpt2": {"num_key_value_heads": None, "tie_word_embeddings": True},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA
    | {
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 48,
    },
    "deepseek_v4": INDEX
    | {
        "num_hidden_layers": 3,
        "layer_types": [
            "heavily_compressed_attention",
            "compressed_sparse_attention",
            "sliding_attention",
        ],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "num_key_value_heads": 1,
        "head_dim": 64,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 8,
        "index_topk": 4,
        "moe_intermediate_size": 64,
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 8.0,
            "original_max_position_embeddings": 32,
        },
    },
}
SLIDING = {
    "num_hidden_layers": 3,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
ROUTED = {
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.8,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}
FACTORS = [1.0, 1.3, 1.6, 1.9, 2.2, 2.5, 2.8, 3.1]
MULTIPLIERS = {
    "embedding_multiplier": 2.0,
    "logits_scaling": 1.5,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
}
FAMILIES |= {
    "gemma2": SLIDING
    | {
        "head_dim": 32,
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        "attn_implementation": "eager",  # the others leave out the soft cap
    },
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": [
            *["sliding_attention"] * 2,
            *["full_attention", "sliding_attention"],
            "full_attention",
        ],
        "sliding_window": 20,
        "head_dim": 32,
        "global_head_dim": 64,
        "final_logit_softcapping": 8.0,
        "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 32,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "tie_word_embeddings": True,
    },
    "gpt_oss": SLIDING
    | {
        "head_dim": 32,
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "phi3": {
        "original_max_position_embeddings": 32,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.5,
            "short_factor": FACTORS[::-1],
            "long_factor": FACTORS,
        },
    },
    "granite": MULTIPLIERS,
    "granitemoehybrid": MULTIPLIERS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "position_embedding_type": "nope",
        "intermediate_size": 64,
        "shared_intermediate_size": 96,
        "num_local_experts": 6,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    },
    "nemotron_h": ROUTED
    | {
        "num_hidden_layers": 5,
        "layers_block_type": [
            "linear_attention",
            "moe",
            "full_attention",
            "linear_attention",
            "mlp",
        ],
        "head_dim": 32,
        "ssm_state_size": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 96,
    },
    "lfm2": {
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 32,
    },
    "olmo3": SLIDING
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
            "full_attention": YARN,
        }
    },
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "glm4_moe": ROUTED
    | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True, "num_nextn_predict_layers": 0},
    "glm4_moe_lite": ROUTED
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 64,
        "q_lora_rank": 96,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 48,
        "v_head_dim": 32,
    },
    "qwen3_next": FAMILIES["qwen3_5_moe_text"]
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},
}
GEMMA4_MOE = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "gemma4_text with experts": ("gemma4_text", GEMMA4_MOE),
    "nemotron_h with latent experts": ("nemotron_h", {"moe_latent_size": 48}),
}
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def random_model(family, **overrides):
    """Every tensor is drawn anew: the usual ones and zeros would hide a norm or bias left out."""
    config = AutoConfig.for_model(family, **deepcopy(SIZES | FAMILIES.get(family, {}) | overrides))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(tensor), config.n_routed_experts, generator=generator).argsort(1)
            tensor.data.copy_(order[:, : tensor.shape[1]])
        elif name.endswith("A_log"):  # slow to forget, so that a lost memory shows
            tensor.data.uniform_(0.02, 0.3, generator=generator).log_()
        elif tensor.dim() == 1 or name.endswith("_bias"):
            centred = ("qwen3_5", "qwen3_next", "gemma2", "gemma3")
            adds_one = family.startswith(centred) and "linear_attn" not in name
            tensor.data.normal_(
                0.0 if "bias" in name or adds_one else 1.0, 0.2, generator=generator
            )
            if family == "gemma4_text" and "q_norm" in name:  # it has no other scale for its scores
                tensor.data.div_(len(tensor) ** 0.5)
        else:
            unit = "embed" in name and not (config.tie_word_embeddings or "gemma" in family)
            tensor.data.normal_(0.0, 1.0 if unit else tensor.shape[-1] ** -0.5, generator=generator)
    return with_configured_eps(model)


def save_checkpoint(folder, family, **overrides):
    folder = Path(folder)
    random_model(family, **overrides).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return folder


def stretch_latents(folder, factor, scales):
    """Makes all that MLA caches `factor` times as large. A power of two changes no bit of a result.

    Each layer gets these `scales` for an FP8 cache.
    """

    def stretched(tensors):
        for name in [name for name in tensors if name.endswith("kv_a_layernorm.weight")]:
            layer = name.removesuffix("kv_a_layernorm.weight")
            tensors[name] *= factor
            tensors[f"{layer}kv_a_proj_with_mqa.weight"][len(tensors[name]) :] *= factor
            tensors[f"{layer}q_b_proj.weight"] /= factor
            tensors[f"{layer}o_proj.weight"] /= factor
            tensors |= {layer + key: torch.tensor(scale) for key, scale in scales.items()}
        return tensors

    edit_tensors(folder, stretched)
    edit_config(folder, lambda config: config | {"quantization_config": {"quant_method": "fp8"}})
    return folder


def save_byte_tokenizer(folder):
    """A token's id is its byte, but for 0 and 1, which are <s> and </s>."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: chr(byte) for byte in printable}
    letters |= {byte: chr(256 + i) for i, byte in enumerate(others)} | {0: "<s>", 1: "</s>"}
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in letters.items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(change(config)))


def mtp_layer(scratch, number=3):
    """An MTP layer for the tiny DeepSeek: its tensors, and its block as a transformers model."""
    block = random_model("deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    block.save_pretrained(scratch)
    saved, generator = load_file(scratch / "model.safetensors"), torch.Generator().manual_seed(1)
    tensors = {
        k.removeprefix("model.layers.0."): v for k, v in saved.items() if ".layers." in k
    } | {
        "shared_head.norm.weight": saved["model.norm.weight"],
        "enorm.weight": torch.normal(1, 0.2, (128,), generator=generator),
        "hnorm.weight": torch.normal(1, 0.2, (128,), generator=generator),
        "eh_proj.weight": torch.normal(0, 1 / 16, (128, 256), generator=generator),
        "embed_tokens.weight": torch.zeros(256, 128),  # copies, which must go unread
        "shared_head.head.weight": torch.zeros(256, 128),
    }
    return {f"model.layers.{number}.{name}": tensor for name, tensor in tensors.items()}, block


def save_with_mtp(folder):
    tensors, _ = mtp_layer(folder / "scratch")
    edit_tensors(save_checkpoint(folder, "deepseek_v3"), lambda main: main | tensors)
    return folder
