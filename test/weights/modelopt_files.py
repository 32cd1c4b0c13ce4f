"""Writes the folder `modelopt` beside this file: tiny checkpoints, and the weights they stand for.

nvidia-modelopt takes too long to import for every run of the tests, so its files are kept. Version
0.49.0 wrote them, on a CPU:

    pip install nvidia-modelopt
    PYTHONPATH=test python test/weights/modelopt_files.py
"""

from copy import deepcopy
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

from support.checkpoints import random_model

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "tie_word_embeddings": True}
BLOCK = {-1: 16, -2: 16}
FP8 = {"num_bits": (4, 3), "axis": None}


def recipe(base, *more):
    return base | {"quant_cfg": deepcopy([*base["quant_cfg"], *more])}


CACHE = mtq.FP8_KV_CFG["quant_cfg"]
RECIPES = {
    "nvfp4": recipe(
        mtq.NVFP4_DEFAULT_CFG, *CACHE, {"quantizer_name": "*self_attn.*_proj*", "enable": False}
    ),
    "fp8": recipe(mtq.FP8_DEFAULT_CFG, *CACHE),
    "fp8-rows": recipe(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
    "fp8-blocks": recipe(
        mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
        {
            "quantizer_name": "*_proj.weight_quantizer",
            "cfg": {"num_bits": (4, 3), "block_sizes": BLOCK},
        },
    ),
    "mixed": recipe(mtq.NVFP4_DEFAULT_CFG, {"quantizer_name": "*self_attn.*_proj.*", "cfg": FP8}),
}


def dequantised(tensors, name):
    codes, scale = tensors[name], tensors[name + "_scale"]
    if codes.dtype == torch.uint8:
        packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        second = tensors[name + "_scale_2"]
        return packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    packed = FP8QTensor(codes.shape, torch.float32, codes)
    if scale.dim() == 4:
        return packed.dequantize(scale=scale[:, 0, :, 0], block_sizes=BLOCK)
    return packed.dequantize(scale=scale.reshape(-1, 1))


if __name__ == "__main__":
    for name, settings in RECIPES.items():
        folder = Path(__file__).with_name("modelopt") / name
        model = random_model("llama", **SIZES).bfloat16()
        model.config.architectures = ["LlamaForCausalLM"]
        mtq.quantize(model, settings, lambda model: model(torch.arange(16)[None]))
        export_hf_checkpoint(model, export_dir=folder)
        (folder / "generation_config.json").unlink()
        tensors = load_file(folder / "model.safetensors")
        weights = {key: dequantised(tensors, key) for key in tensors if key + "_scale" in tensors}
        save_file(weights, folder / "dequantised.safetensors")
