"""Files that compressed-tensors wrote, against its own dequantisation."""

import shutil

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from chitu.cli import preprocess
from chitu.compat.translation import config_for
from chitu.errors import ChituError
from support.checkpoints import edit_tensors, save_checkpoint
from support.engine import LocalEngine, request, worst_error
from support.loading import check_any_part, check_imitation, encodings, opened, rounding_of_inputs

SIZES = {"intermediate_size": 192, "num_hidden_layers": 1}
UP = "model.layers.0.mlp.up_proj."


def scheme(preset, *targets, **weights):
    fields = preset_name_to_scheme(preset, list(targets or ["Linear"])).model_dump()
    return fields | {"weights": fields["weights"] | weights}


BY_ROW = {"strategy": "channel", "group_size": None}
INTEGERS = {
    "W4A16": [scheme("W4A16", group_size=64)],
    "W4A16 asymmetric": [scheme("W4A16_ASYM", group_size=32)],
    "W4A16 in 16s": [scheme("W4A16", group_size=16)],
    "W4A16 by row": [scheme("W4A16", **BY_ROW)],
    "W4A16 by row, asymmetric": [scheme("W4A16_ASYM", **BY_ROW)],
    "W4A16 by tensor": [scheme("W4A16_ASYM", strategy="tensor", group_size=None)],
    "W3A16 asymmetric": [scheme("W3A16", group_size=64, symmetric=False)],
    "W6A16": [scheme("W6A16", group_size=32)],
    "W8A16": [scheme("W8A16", **BY_ROW)],
    "W8A16 asymmetric": [scheme("W8A16", group_size=64, symmetric=False)],
    "W8A8": [scheme("W8A8")],
    "W8A8 asymmetric": [scheme("W8A8", symmetric=False)],
    "NVFP4": [scheme("NVFP4")],
    "MXFP4": [scheme("MXFP4A16")],
}
SCHEMES = INTEGERS | {
    "FP8 by tensor": [scheme("FP8")],
    "FP8 by row": [scheme("FP8_DYNAMIC")],
    "FP8 by block": [scheme("FP8_BLOCK")],
    "MXFP8": [scheme("MXFP8")],
    # Both sizes of block make 2 × 2 of them, so only the targets tell which a matrix has.
    "mixed": [
        scheme("W4A16_ASYM", group_size=64),
        scheme("NVFP4A16", r"re:.*self_attn\.[qkv]_proj"),
        scheme("W8A8", "model.layers.0.self_attn.k_proj"),
        scheme("FP8_BLOCK", "re:.*gate_proj", block_structure=[128, 64]),
        scheme("FP8_BLOCK", "re:.*up_proj", block_structure=[96, 64]),
    ],
}


def as_modules(tensors):
    """A Linear for each matrix but the embedding. So has each expert, as in llm-compressor."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = root
        for depth, word in enumerate(path, 1):
            is_linear = depth == len(path) and tensor.dim() == 2 and "embed" not in word
            if not hasattr(module, word):
                new = nn.Linear(*tensor.shape[::-1], bias=False) if is_linear else nn.Module()
                module.add_module(word, new)
            module = getattr(module, word)
        setattr(module, last, nn.Parameter(tensor.clone(), requires_grad=False))
    return root


def observe(linear):
    """The library's scales for the range of each group. Its observers are in llm-compressor."""
    args, weight = linear.quantization_scheme.weights, linear.weight.data
    rows, groups = (*linear.weight_scale.shape, 1)[:2]
    high, wide = args.block_structure or (len(weight) // rows, weight.shape[1] // groups)
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % wide, 0, -len(weight) % high))
    blocks, shared = padded.view(rows, high, groups, wide), None
    if hasattr(linear, "weight_global_scale"):
        shared = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, shared)
    linear.weight_scale.data.copy_(scales.view_as(linear.weight_scale))
    linear.weight_zero_point.data.copy_(zeros.view_as(linear.weight_zero_point))


def nvfp4_in_float32(linear):
    """`decompress` takes these same steps in bfloat16."""
    rows, pairs = linear.weight_packed.shape
    levels = unpack_fp4_from_uint8(linear.weight_packed, rows, 2 * pairs, torch.float32)
    args, shared = linear.quantization_scheme.weights, linear.weight_global_scale
    return dequantize(levels, linear.weight_scale.float(), args=args, global_scale=shared)


def compress(folder, groups, ignore=("lm_head",), transforms=None):
    """Rewrites a float checkpoint, and gives the weights that the library reads back."""
    floats = load_file(folder / "model.safetensors")
    model = as_modules(floats)
    if transforms:
        apply_transform_config(model, TransformConfig(config_groups=transforms))
    named = {f"group_{i}": group for i, group in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    linears = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for linear in linears.values():
        observe(linear)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.quantization_config.ignore = list(ignore)  # it would spell out each pattern
    compressor.compress_model(model)
    stored = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(stored, folder / "model.safetensors")
    compressor.update_config(folder)
    nvfp4 = {
        f"{name}.weight": nvfp4_in_float32(linear)
        for name, linear in linears.items()
        if hasattr(linear, "weight_global_scale")
    }
    compressor.decompress_model(model)
    return {name: model.state_dict()[name].float() for name in floats} | nvfp4


def twin_of(original, folder, weights):
    edit_tensors(shutil.copytree(original, folder), lambda _: weights)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"), "llama", **SIZES)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize("name", SCHEMES)
def test_it_reads_and_imitates_a_scheme(folder, name):
    weights = compress(folder, SCHEMES[name])
    model = opened(folder, dtype="bfloat16", keep_dtype_in_checkpoint=True)
    check_any_part(model, weights)
    assert sum(encoding.low_bit for encoding in encodings(model).values()) == 7
    assert (rounding_of_inputs(model) == {torch.int8}) == (name in INTEGERS)
    check_imitation(folder)


def test_scattered_groups(folder):
    """The library no longer writes them. It stored the inputs in the model's order, as here."""
    weights = compress(folder, SCHEMES["W4A16 asymmetric"])
    order = torch.randperm(128, generator=torch.Generator().manual_seed(0))

    def shuffle(tensors):
        codes = unpack_from_int32(tensors[UP + "weight_packed"], 4, (192, 128))
        return tensors | {
            UP + "weight_packed": pack_to_int32(codes[:, order], 4),
            UP + "weight_g_idx": order.int() // 32,
            "model.layers.0.mlp.gate_proj.weight_g_idx": torch.full((128,), -1).int(),
        }

    edit_tensors(folder, shuffle)
    weights[UP + "weight"] = weights[UP + "weight"][:, order]
    check_any_part(opened(folder, dtype="float32"), weights)


def test_rotations_that_are_in_the_weights_need_nothing(folder):
    apply = [
        {"targets": ["re:.*v_proj"], "location": "weight_output"},
        {"targets": ["re:.*o_proj"], "location": "weight_input", "inverse": True},
    ]
    rotation = {"R2": {"type": "hadamard", "head_dim": 32, "apply": apply}}
    weights = compress(folder, SCHEMES["W4A16"], transforms=rotation)
    assert "weight_output" in (folder / "config.json").read_text()
    check_any_part(opened(folder, dtype="float32"), weights)


@pytest.mark.slow
def test_two_ranks_match_transformers_and_preprocessing_keeps_the_bits(original, folder, tmp_path):
    groups = [*SCHEMES["mixed"], scheme("MXFP4A16", "re:.*v_proj"), scheme("NVFP4", "re:.*o_proj")]
    twin = twin_of(original, tmp_path / "twin", compress(folder, groups))
    assert worst_error(folder, twin, tp_size=2) < 1e-4
    preprocess.preprocess(config_for(folder, dtype="bfloat16"), tmp_path / "saved")
    asked = request(range(40), 5, logprobs=3)
    saved = LocalEngine(tmp_path / "saved", dtype="bfloat16", skip_preprocess=True)
    assert saved.run(asked) == LocalEngine(folder, dtype="bfloat16").run(asked)


@pytest.mark.slow
def test_fused_projections_on_two_ranks(tmp_path):
    original = save_checkpoint(tmp_path / "floats", "phi3", **SIZES)
    folder = shutil.copytree(original, tmp_path / "model")
    groups = [scheme("W4A16_ASYM", group_size=32), scheme("NVFP4", "re:.*gate_up_proj")]
    twin = twin_of(original, tmp_path / "twin", compress(folder, groups))
    assert worst_error(folder, twin, tp_size=2) < 1e-4
    check_imitation(folder)


@pytest.mark.slow
def test_int4_experts_as_in_kimi_k2_thinking(tmp_path):
    original = save_checkpoint(tmp_path / "floats", "deepseek_v3", num_hidden_layers=2)
    folder = shutil.copytree(original, tmp_path / "model")
    kept = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)"]
    weights = compress(folder, [scheme("W4A16", group_size=32)], kept)
    assert worst_error(folder, twin_of(original, tmp_path / "twin", weights), tp_size=2) < 1e-4
    check_imitation(folder)
    miniature = encodings(opened(folder, miniature=True))
    assert all(held.low_bit == (".experts." in name) for name, held in miniature.items())


@pytest.mark.parametrize(
    ("name", "tensor", "value", "message"),
    [
        ("W4A16", "weight_scale", torch.ones(192, 3), r"\[192, 3\], which is not one scale"),
        ("W4A16", "weight_scale", None, f"lacks {UP}weight_scale"),
        ("W4A16", "weight_packed", torch.ones(192, 13).int(), r"implies \[192, 16\]"),
        ("W4A16 asymmetric", "weight_zero_point", None, f"lacks {UP}weight_zero_point"),
        ("NVFP4", "weight_global_scale", None, f"lacks {UP}weight_global_scale"),
        ("FP8 by row", "weight_zero_point", torch.ones(192, 1).char(), "is not 0"),
    ],
)
def test_a_broken_module_is_named(folder, name, tensor, value, message):
    compress(folder, SCHEMES[name])
    edit_tensors(
        folder, lambda t: {k: v for k, v in (t | {UP + tensor: value}).items() if v is not None}
    )
    with pytest.raises(ChituError, match=message):
        opened(folder)
