"""Each published format against transformers on its independently dequantised twin."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from chitu.errors import ChituError
from support.checkpoints import edit_config, edit_tensors, random_model, save_checkpoint
from support.engine import LocalEngine, request, worst_error
from support.formats import awq, fp8, gptq, ministral_fp8, mxfp4, nf4, quantise
from support.loading import check_any_part, imagined, opened, rounding_of_inputs
from support.tools import EVERYTHING, REPEAT, slow

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
NF4 = {"quant_method": "bitsandbytes"}
by_block = partial(fp8, block=(128, 128))
by_row = partial(fp8, block=(1, None), name="weight_scale")
FORMATS = {
    "fp8 blocks": (FP8, by_block),
    "fp8 small blocks": (FP8 | {"weight_block_size": [16, 24]}, partial(fp8, block=(16, 24))),
    "fp8 bfloat16 scales": (FP8, partial(by_block, dtype=torch.bfloat16)),
    "fp8 ue8m0": (FP8 | {"scale_fmt": "ue8m0"}, partial(by_block, dtype=torch.float8_e8m0fnu)),
    "fp8 tensor": ({"quant_method": "fp8"}, partial(by_row, block=(None, None), shape=())),
    "fp8 static": (FP8 | {"weight_block_size": None, "activation_scheme": "static"}, ministral_fp8),
    "fp8 channel": ({"quant_method": "compressed-tensors"}, by_row, partial(by_row, shape=(-1,))),
    "mxfp4": (QUARK, mxfp4),
    "mixed": (QUARK, mxfp4, None, by_row, mxfp4, by_block),
    "awq": (
        {"quant_method": "awq", "version": "gemm", "group_size": 64},
        partial(awq, group_size=64),
    ),
    "gptq": (GPTQ, partial(gptq, group_size=32)),
    "gptq desc_act": (GPTQ | {"desc_act": True}, partial(gptq, group_size=32, desc_act=True)),
    "gptq v2, one group": (
        GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"},
        partial(gptq, group_size=None, v2=True),
    ),
    "gptq v2, newer key": (GPTQ | {"format": "gptq_v2"}, partial(gptq, group_size=32, v2=True)),
    "nf4": (NF4, nf4),
    "nf4 nested": (NF4, partial(nf4, nested=True)),
}


def save_quantised(folder, family, format_):
    """Gives the twin, as a transformers model."""
    scheme, *writers = FORMATS[format_]
    stored, twin = quantise(
        load_file(save_checkpoint(folder, family) / "model.safetensors"), *writers
    )
    random_model(family).save_pretrained(folder / "twin")
    edit_tensors(folder / "twin", lambda _: twin)
    edit_tensors(folder, lambda _: stored)
    edit_config(folder, lambda config: config | {"quantization_config": scheme})
    return AutoModelForCausalLM.from_pretrained(folder / "twin", dtype=torch.float32)


# These differ from another format only in how a tensor is read, which Llama covers.
VARIATIONS = ("fp8 bfloat16 scales", "fp8 ue8m0", "gptq v2, newer key", "nf4 nested")


@pytest.mark.parametrize("family", ["llama", *slow("deepseek_v3")])
@pytest.mark.parametrize("format_", FORMATS)
@pytest.mark.slow
def test_a_format_matches_its_twin(tmp_path, family, format_):
    if family != "llama" and format_ in VARIATIONS and not EVERYTHING:
        pytest.skip(REPEAT)
    twin = save_quantised(tmp_path, family, format_)
    assert worst_error(tmp_path, twin) < 1e-4
    assert worst_error(tmp_path, twin, attn_type="ref", mla_absorb="absorb") < 1e-4


def test_widening(tmp_path):
    twin = save_quantised(tmp_path, "llama", "fp8 blocks")
    error = partial(worst_error, tmp_path, twin)
    assert error(dtype="float32", raise_lower_bit_float_to="bfloat16") < 1e-4
    assert (
        error(dtype="bfloat16", raise_lower_bit_float_to="float16") <= error(dtype="bfloat16") < 0.1
    )


@pytest.mark.parametrize(
    ("quant", "bound"), [("int8", 0.1), ("fp8", 0.5), ("int4", 2), ("mxfp4", 3)]
)
def test_quantising_while_loading(tmp_path, quant, bound):
    model = random_model("llama")
    model.save_pretrained(tmp_path)
    assert 0.01 < worst_error(tmp_path, model, quant=quant) < bound
    # In float32 nothing but the weights is rounded, so both kinds of ops agree.
    asked = request(range(50), prompt_logprobs=0)
    ours, theirs = (
        LocalEngine(tmp_path, quant=quant, dtype="float32", attn_type=ops).run(asked)[0]
        for ops in ("auto", "ref")
    )
    for a, b in zip(ours.prompt_logprobs, theirs.prompt_logprobs, strict=True):
        assert a.value == pytest.approx(b.value, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_fp8_cache(tmp_path, family):
    model = random_model(family, first_k_dense_replace=3)  # no router to flip
    model.save_pretrained(tmp_path)
    assert 1e-3 < worst_error(tmp_path, model, kv_cache_dtype="fp8_e4m3") < 0.75


UP = "model.layers.1.mlp.up_proj."


@pytest.mark.parametrize(
    ("format_", "name", "value", "message"),
    [
        ("fp8 blocks", "weight_scale_inv", None, f"lacks {UP}weight_scale_inv"),
        ("fp8 blocks", "weight_scale_inv", torch.ones(3, 2), r"128 × 128 imply \[2, 1\]"),
        ("mxfp4", "weight_scale", torch.ones(176, 8).byte(), r"implies \[176, 4\]"),
        ("mxfp4", "weight_scale_2", torch.ones(1), f"no place for .*{UP}weight_scale_2"),
        ("gptq", "g_idx", torch.full((128,), 4).int(), "g_idx names a group"),
        ("gptq", "bias", torch.ones(176), f"no place for .*{UP}bias"),
        ("awq", "qzeros", None, f"lacks {UP}qzeros"),
    ],
)
def test_a_broken_low_bit_module_is_named(tmp_path, format_, name, value, message):
    save_quantised(tmp_path, "llama", format_)
    edit_tensors(
        tmp_path, lambda t: {k: v for k, v in (t | {UP + name: value}).items() if v is not None}
    )
    with pytest.raises(ChituError, match=message):
        LocalEngine(tmp_path)


def test_quant_must_match_a_quantised_checkpoint(tmp_path):
    twin = save_quantised(tmp_path, "llama", "awq")
    assert worst_error(tmp_path, twin, quant="int4") < 1e-4
    with pytest.raises(ChituError, match=r"already quantised \(awq\)"):
        LocalEngine(tmp_path, quant="int8")


@pytest.mark.parametrize(
    ("format_", "name", "value"),
    [
        ("gptq", UP + "g_idx", torch.zeros(128).int()),
        ("mxfp4", "model.layers.0.self_attn.prob_output_scale", torch.tensor(1.0)),
    ],
)
def test_tensors_that_say_nothing(tmp_path, format_, name, value):
    twin = save_quantised(tmp_path, "llama", format_)
    edit_tensors(tmp_path, lambda tensors: tensors | {name: value})
    assert worst_error(tmp_path, twin) < 1e-4


@pytest.mark.parametrize("format_", ["awq", "gptq", "gptq v2, one group", "mxfp4"])
def test_a_format_is_multiplied_as_integers(tmp_path, format_):
    save_quantised(tmp_path, "llama", format_)
    assert rounding_of_inputs(opened(tmp_path, dtype="bfloat16")) == {torch.int8}


def test_awq_is_sized_by_its_own_groups(tmp_path):
    """The estimate comes first, and must not refuse a model that fits."""
    save_quantised(tmp_path, "llama", "awq")
    assert imagined(tmp_path).weights.size == opened(tmp_path).weights.size


@pytest.mark.parametrize("format_", FORMATS)
def test_any_part_of_a_matrix_has_its_weights(tmp_path, format_):
    """However a rank's slice cuts through blocks, words and bytes."""
    twin = save_quantised(tmp_path, "llama", format_).state_dict()
    check_any_part(opened(tmp_path, dtype="float32"), twin)


@pytest.mark.parametrize("format_", ["fp8 blocks", "mxfp4", "awq", "gptq desc_act", "nf4"])
def test_quantised_shards(tmp_path, format_, caplog):
    """Each rank has 44 of the MLP's channels, so most slices start inside a block."""
    twin = save_quantised(tmp_path, "llama", format_)
    assert worst_error(tmp_path, twin, tp_size=4) < 1e-4
    assert "several times slower" in caplog.text
