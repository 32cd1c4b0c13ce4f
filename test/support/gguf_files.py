"""GGUF files from tiny checkpoints, by the gguf package's writer and its tables of names."""

import json
import re
from collections import defaultdict
from functools import cache

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.checkpoints import edit_tensors, save_checkpoint
from support.mtp import as_v4_publishes

ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "glm_moe_dsa": "glm-dsa",
    "deepseek_v4": "deepseek4",
}
KEYS = {  # of config.json, each with the writer's method or the file's key
    "max_position_embeddings n_positions": "add_context_length",
    "hidden_size n_embd": "add_embedding_length",
    "intermediate_size": "add_feed_forward_length",
    "num_attention_heads n_head": "add_head_count",
    "num_key_value_heads": "add_head_count_kv",
    "head_dim": "add_key_length",
    "rms_norm_eps": "add_layer_norm_rms_eps",
    "layer_norm_epsilon": "add_layer_norm_eps",
    "sliding_window": "add_sliding_window",
    "final_logit_softcapping": "add_final_logit_softcapping",
    "num_local_experts num_experts n_routed_experts": "add_expert_count",
    "num_experts_per_tok": "add_expert_used_count",
    "moe_intermediate_size": "add_expert_feed_forward_length",
    "shared_expert_intermediate_size": "add_expert_shared_feed_forward_length",
    "n_shared_experts": "add_expert_shared_count",
    "n_group": "add_expert_group_count",
    "topk_group": "add_expert_group_used_count",
    "routed_scaling_factor": "add_expert_weights_scale",
    "norm_topk_prob": "add_expert_weights_norm",
    "first_k_dense_replace": "add_leading_dense_block_count",
    "attention_multiplier": "add_attention_scale",
    "embedding_multiplier": "add_embedding_scale",
    "residual_multiplier": "add_residual_scale",
    "logits_scaling": "add_logit_scale",
    "q_lora_rank": "add_q_lora_rank",
    "kv_lora_rank": "add_kv_lora_rank",
    "qk_rope_head_dim": "add_rope_dimension_count",
    "v_head_dim": "add_value_length_mla",
    "index_n_heads": "add_indexer_head_count",
    "index_head_dim": "add_indexer_key_length",
    "index_topk": "add_indexer_top_k",
    "linear_conv_kernel_dim": "add_ssm_conv_kernel",
    "linear_key_head_dim": "add_ssm_state_size",
    "linear_num_key_heads": "add_ssm_group_count",
    "linear_num_value_heads": "add_ssm_time_step_rank",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
V4_NAMES = {  # which the package has no table for
    "^layers": "blk",
    "^embed": "token_embd",
    "^norm": "output_norm",
    r"^head\.": "output.",
    "^hc_head": "output_hc",
    r"attn\.attn_sink": "attn_sinks",
    r"attn\.(q|kv)_norm": r"attn_\1_a_norm",
    r"attn\.wo_": "attn_output_",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"(attn\.(indexer)|(attn))\.compressor\.w?": r"\2\3_compressor_",
    r"attn\.w": "attn_",
    r"ffn\.gate\.weight": "ffn_gate_inp.weight",
    r"ffn\.gate\.bias": "exp_probs_b.bias",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid",
    **{
        rf"ffn\.{ours}\.w{number}": f"ffn_{part}_{theirs}"
        for ours, theirs in [("experts", "exps"), ("shared_experts", "shexp")]
        for number, part in enumerate(["gate", "down", "up"], 1)
    },
    r"(?<!weight)(?<!bias)$": ".weight",
}
QWEN_MTP = {
    "layers.0.": "",
    "fc.": "eh_proj.",
    "pre_fc_norm_embedding.": "enorm.",
    "pre_fc_norm_hidden.": "hnorm.",
    "norm.": "shared_head.norm.",
}


@cache
def _usable_blocks(type_name):
    """Random bytes, of which those are kept that the package reads as small, centred weights."""
    dtype = gguf.GGMLQuantizationType[type_name]
    blocks = np.random.default_rng(0).integers(256, size=(8192, gguf.GGML_QUANT_SIZES[dtype][1]))
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(blocks := blocks.astype(np.uint8), dtype)
        spread, mean = weights.std(1), weights.mean(1)
        return blocks[(spread > 0.01) & (spread < 0.1) & (abs(mean) < spread / 2)]


def random_blocks(type_name, shape, rng):
    """As bytes, and as the floats that the package makes of them."""
    dtype = gguf.GGMLQuantizationType[type_name]
    count = (*shape[:-1], shape[-1] // gguf.GGML_QUANT_SIZES[dtype][0])
    data = rng.choice(_usable_blocks(type_name), count).reshape(*shape[:-1], -1)
    return torch.from_numpy(data), torch.from_numpy(gguf.dequantize(data, dtype))


def quantised_llama(folder, *types, **overrides):
    """Its matrices take these types in turn. Gives the file, and transformers on its values."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    rng, blocks = np.random.default_rng(0), {}

    def replace(name, tensor):
        if tensor.dim() == 2:
            type_name = types[len(blocks) % len(types)]
            data, tensor = random_blocks(type_name, tensor.shape, rng)
            blocks[name] = (data, gguf.GGMLQuantizationType[type_name])
        return tensor

    save_checkpoint(folder, "llama", **sizes | overrides)
    edit_tensors(folder, lambda all_: {name: replace(name, t) for name, t in all_.items()})
    return convert(folder, blocks), AutoModelForCausalLM.from_pretrained(folder)


def convert(folder, blocks=None, extra=None, keep=".", name="model.gguf", **options):
    """`blocks` stand in for some tensors, `extra` are added, and only names like `keep` stay."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    writer = gguf.GGUFWriter(folder / name, architecture, **options)
    tensors, blocks = load_file(folder / "model.safetensors"), blocks or {}
    layers = config.get("num_hidden_layers") or config["n_layer"]
    has_mtp = any(re.match(rf"mtp|model\.layers\.{layers}", name) for name in tensors)
    has_mtp = has_mtp and bool(re.search(keep, f"blk.{layers}."))
    writer.add_block_count(layers + has_mtp)
    writer.add_nextn_predict_layers(int(has_mtp))
    _add_settings(writer, config)
    add_tokenizer(writer, (folder / "tokenizer.json").read_text(), "gpt-2")
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )

    table = "glm-dsa" if architecture.startswith("deepseek") else architecture
    table = next(key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == table)
    names, stacks = gguf.get_tensor_name_map(table, layers + 1), defaultdict(list)
    for original in sorted(tensors, key=lambda name: (len(name), name)):
        tensor, dtype = blocks.get(original, (tensors[original], None))
        for name, part in _transformed(original, tensor, config, architecture):
            name = re.sub(r"experts\.\d+\.", "experts.", name)
            if architecture == "deepseek4":
                for pattern, replacement in V4_NAMES.items():
                    name = re.sub(pattern, replacement, name)
            elif not name.startswith("blk"):
                name = names.get_name(name, (".weight", ".bias")) or name
            stacks[name, dtype].append(part.contiguous().numpy())
    for (name, dtype), parts in stacks.items():
        if re.search(keep, name):
            writer.add_tensor(name, np.stack(parts) if parts[1:] else parts[0], raw_dtype=dtype)
    for name, tensor in (extra or {}).items():
        writer.add_tensor(name, tensor)
    return finish(writer)


def finish(writer):
    """Gives the first file."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def add_tokenizer(writer, tokenizer_json, pre):
    """A byte-level BPE."""
    saved = json.loads(tokenizer_json)
    added = {each["content"]: each for each in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | {text: each["id"] for text, each in added.items()}
    tokens, kinds = sorted(ids, key=ids.get), gguf.TokenType
    by_text = {t: kinds.CONTROL if e["special"] else kinds.USER_DEFINED for t, e in added.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([by_text.get(token, kinds.NORMAL) for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])


def _add_settings(writer, config):
    def add(key, value):
        key = f"{writer.arch}.{key}"
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)

    for keys, target in KEYS.items():
        if value := next(filter(None, map(config.get, keys.split())), None):
            getattr(writer, target)(value) if target.startswith("add_") else add(target, value)
    ropes = config.get("rope_parameters") or {}
    rope = ropes.get("full_attention") or ropes.get("compress") or ropes
    if rope:
        writer.add_rope_freq_base(ropes.get("main", rope)["rope_theta"])
    if "sliding_attention" in ropes:
        writer.add_rope_freq_base_swa(ropes["sliding_attention"]["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 1))
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope.get("mscale_all_dim", 0))

    if writer.arch == "gpt2":
        writer.add_feed_forward_length(4 * config["n_embd"])
    elif writer.arch == "smollm3":
        add("attention.rope_pattern", list(map(bool, config["no_rope_layers"])))
    elif writer.arch.startswith("qwen35"):
        writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
        writer.add_rope_dimension_count(config["head_dim"] // 4)
        writer.add_ssm_inner_size(
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )
    elif writer.arch == "deepseek4":
        writer.add_rope_dimension_count(config["head_dim"] // 4)
        writer.add_swiglu_clamp_exp([config["swiglu_limit"]] * 3)
        add("attention.compress_ratios", [128, 4, 0])
        add("hash_layer_count", 1)
    elif "kv_lora_rank" in config:
        writer.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])


def _transformed(name, tensor, config, architecture):
    """What llama.cpp's converter does to a tensor, as pairs of a name and a tensor."""
    name = name.replace("language_model.", "").replace(
        "e_score_correction_bias", "e_score_correction.bias"
    )
    if architecture in ("llama", "granitemoe", "smollm3"):
        if found := re.search(r"([qk])_proj", name):
            heads = config["num_attention_heads" if found[1] == "q" else "num_key_value_heads"]
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        name = re.sub(r"model\.(.*)block_sparse_moe(?=\.experts)", r"\1feed_forward", name)
        if "input_linear" in name:  # as --fuse-gate-up-exps leaves it
            name = f"blk.{name.split('.')[2]}.ffn_gate_up_exps.weight"
    elif architecture == "gpt2" and re.search(r"c_\w+\.weight", name):
        tensor = tensor.T
    elif architecture == "gemma3" and name.endswith("norm.weight"):
        tensor = tensor + 1
    elif architecture.startswith("qwen35"):
        name, tensor = _qwen35(name, tensor, config)
    elif architecture == "deepseek4":
        name, tensor = as_v4_publishes(name), tensor.int() if "tid2eid" in name else tensor
    elif "kv_b_proj" in name:
        by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
        keys, values = by_head.tensor_split([config["qk_nope_head_dim"]], 1)
        return [(name.replace("kv_b", "k_b"), keys.mT), (name.replace("kv_b", "v_b"), values)]
    return [(name, tensor)]


def _qwen35(name, tensor, config):
    for old, new in QWEN_MTP.items():
        name = name.replace(f"mtp.{old}", f"model.layers.{config['num_hidden_layers']}.{new}")
    if "linear_attn" not in name:
        return name, tensor + 1 if name.endswith("norm.weight") else tensor.squeeze()
    if ".norm." in name:
        return name, tensor
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    tensor = -tensor.exp() if "A_log" in name else tensor.squeeze()
    axis = int("out_proj" in name)
    first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv1d", name) else 0
    same, moved = tensor.transpose(0, axis).tensor_split([first])
    moved = moved.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2)
    return name.replace("dt_bias", "dt_proj.bias"), torch.cat([same, moved]).transpose(0, axis)
