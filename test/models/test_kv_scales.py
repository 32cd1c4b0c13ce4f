"""An FP8 cache uses the scales that a checkpoint stores."""

import pytest
import torch
from safetensors.torch import safe_open, save_file

from chitu.cli.preprocess import preprocess
from chitu.compat.translation import config_for
from chitu.errors import ChituError
from support.checkpoints import edit_config, edit_tensors, save_checkpoint, stretch_latents
from support.engine import LocalEngine, request

K, V = 2048.0, 2.0**-12  # unscaled, FP8 would clip such keys and lose such values
ASKED = request(range(30, 70), 4, logprobs=5)
FP8 = {"kv_cache_dtype": "fp8_e4m3"}


def save_stretched(folder, family, scales):
    """The same function as the usual checkpoint. Powers of two change no bit of it."""
    q, k = ("q_norm", "k_norm") if family == "qwen3" else ("q_proj", "k_proj")
    factors = {q: 1 / K, k: K, "v_proj": V, "o_proj": 1 / V}

    def stretched(tensors):
        tensors = {name: t * factors.get(name.split(".")[-2], 1) for name, t in tensors.items()}
        own = {f"model.layers.{i}.self_attn.{n}": s for i in range(2) for n, s in scales.items()}
        return tensors | {name: torch.tensor(scale) for name, scale in own.items()}

    edit_tensors(save_checkpoint(folder, family), stretched)
    edit_config(folder, lambda config: config | {"quantization_config": {"quant_method": "fp8"}})
    return folder


@pytest.mark.parametrize(
    ("family", "scales"),
    [
        ("llama", {"k_scale": [K], "v_scale": [V]}),
        ("qwen3", {"k_proj.k_scale": K, "v_proj.v_scale": V}),
        ("llama", {"k_scale": [[[K / 4]], [[K]]], "v_scale": [[[V]], [[V / 2]]]}),
    ],
    ids=["compressed-tensors", "ModelOpt", "by head"],
)
def test_stored_scales_bring_keys_and_values_into_range(tmp_path, family, scales):
    usual = save_checkpoint(tmp_path / "usual", family)
    folder = save_stretched(tmp_path / "stretched", family, scales)
    for cache in (FP8, {}):
        assert LocalEngine(folder, **cache).run(ASKED) == LocalEngine(usual, **cache).run(ASKED)


def test_preprocessing_keeps_them_and_without_them_the_answer_changes(tmp_path):
    folder = save_stretched(tmp_path / "scaled", "llama", {"k_scale": K, "v_scale": V})
    preprocess(config_for(str(folder)), tmp_path / "saved")
    expected = LocalEngine(folder, **FP8).run(ASKED)
    assert LocalEngine(tmp_path / "saved", skip_preprocess=True, **FP8).run(ASKED) == expected
    unscaled = LocalEngine(save_stretched(tmp_path / "bare", "llama", {}), **FP8).run(ASKED)
    assert unscaled != expected

    with safe_open(file := tmp_path / "saved/rank-0.chitu", "pt") as saved:  # as older ones are
        names = [name for name in saved.offset_keys() if "_scale" not in name]
        kept = {name: saved.get_tensor(name).clone() for name in names}
        metadata = saved.metadata()
    save_file(kept, file, metadata)
    assert LocalEngine(tmp_path / "saved", skip_preprocess=True, **FP8).run(ASKED) == unscaled


def test_a_scale_of_zero_is_refused_only_where_it_would_be_used(tmp_path):
    folder = save_stretched(tmp_path, "llama", {"k_scale": 0.0, "v_scale": V})
    assert LocalEngine(folder).run(ASKED)[0].finish == "length"
    with pytest.raises(ChituError, match=r"layers\.0\.self_attn\.k_scale and v_scale are 0\.0"):
        LocalEngine(folder, **FP8)


def save_latents(folder, factor, scales, family="deepseek_v3"):
    return stretch_latents(save_checkpoint(folder, family, num_hidden_layers=2), factor, scales)


@pytest.mark.parametrize(
    ("family", "factor", "scales", "settings"),
    [
        ("deepseek_v3", V, {"k_scale": [V]}, {}),
        ("deepseek_v3", V, {"k_scale": [V / 64], "v_scale": [V]}, {"mla_absorb": "absorb"}),
        ("deepseek_v3", K, {"k_proj.k_scale": K, "v_proj.v_scale": 1.0}, {"mla_absorb": "none"}),
        ("deepseek_v3", K, {"k_scale": K}, {"attn_type": "ref"}),
        ("deepseek_v32", K, {"k_scale": K}, {}),
        ("deepseek_v3", 1.0, {"k_scale": V}, {"mla_absorb": "none"}),
    ],
    ids=["absorbed", "precomputed", "expanded", "reference", "sparse", "expanded, and not clipped"],
)
def test_latent_attention_takes_the_larger_scale(tmp_path, family, factor, scales, settings):
    usual = save_latents(tmp_path / "usual", 1.0, {}, family)
    folder = save_latents(tmp_path / "stretched", factor, scales, family)
    for cache in (FP8 | settings, settings):
        assert LocalEngine(folder, **cache).run(ASKED) == LocalEngine(usual, **cache).run(ASKED)


def test_preprocessing_keeps_a_latents_scale_and_without_it_the_answer_changes(tmp_path):
    folder = save_latents(tmp_path / "scaled", K, {"v_proj.v_scale": K})
    preprocess(config_for(str(folder)), tmp_path / "saved")
    expected = LocalEngine(folder, **FP8).run(ASKED)
    assert LocalEngine(tmp_path / "saved", skip_preprocess=True, **FP8).run(ASKED) == expected
    assert LocalEngine(save_latents(tmp_path / "bare", K, {}), **FP8).run(ASKED) != expected


def test_a_latents_scale_of_zero_is_refused(tmp_path):
    with pytest.raises(ChituError, match=r"layers\.0\.self_attn\.k_scale and v_scale is 0\.0"):
        LocalEngine(save_latents(tmp_path, 1.0, {"k_scale": 0.0}), **FP8)
