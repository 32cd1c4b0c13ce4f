"""GGUF files of types that only llama.cpp's C code makes: a tiny Llama with random blocks."""

import json
import re
from functools import cache

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from support.checkpoints import edit_tensors, save_checkpoint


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


def convert(folder, blocks):
    """A Llama, in which `blocks` stand in for some tensors."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_block_count(layers := config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    add_byte_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, floats in load_file(folder / "model.safetensors").items():
        tensor, dtype = blocks.get(name, (floats, None))
        if re.search("[qk]_proj", name):  # the rows that rotate together become neighbours
            tensor = tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2)
            tensor = tensor.flatten(0, 2)
        name = names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(name, tensor.contiguous().numpy(), raw_dtype=dtype)
    return finish(writer)


def add_byte_tokenizer(writer, folder):
    """That of a tiny checkpoint."""
    add_tokenizer(writer, (folder / "tokenizer.json").read_text(), "gpt-2")
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])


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
