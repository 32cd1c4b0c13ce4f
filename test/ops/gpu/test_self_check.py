"""The check that a GPU passes before anything is downloaded."""

import logging
from unittest.mock import Mock

import pytest
import triton.language as tl

from chitu.engine import self_check, startup
from chitu.engine.self_check import check_gpu
from chitu.errors import ChituError
from chitu.ops.gpu.device import Gpu
from support.checkpoints import FAMILIES, save_checkpoint
from support.engine import LocalEngine
from support.gguf_files import quantised_llama


class Passed(Exception):
    pass


@pytest.fixture
def start(graphs, on_gpu, monkeypatch):
    """Starts an engine, as far as the point where it would download."""
    monkeypatch.setattr(self_check, "check_gpu", check_gpu)
    monkeypatch.setattr(startup, "open_model", Mock(side_effect=Passed))
    if not on_gpu:
        monkeypatch.setattr(self_check, "_ROW_COUNTS", (1, 17))
    return lambda model, **settings: LocalEngine(model, attn_type="triton", **settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(start, on_gpu, tmp_path, caplog, family):
    if not on_gpu and family not in ("glm_moe_dsa", "qwen3_5_text", "deepseek_v4", "gpt2"):
        pytest.skip("the interpreter is slow, and other families reach every op")
    caplog.set_level(logging.INFO)
    with pytest.raises(Passed):
        start(save_checkpoint(tmp_path, family))
    assert "GPU ops match the reference" in caplog.text


def test_a_gguf_file_passes(start, tmp_path):
    with pytest.raises(Passed):
        start(quantised_llama(tmp_path, "Q4_K", "Q6_K")[0])


@pytest.mark.parametrize(
    "name", ["Qwen3-8B", "DeepSeek-R1", "GLM-5-FP8", "Qwen3.5-397B-A17B-MXFP4", "DeepSeek-V4-Flash"]
)
def test_real_widths_pass(start, on_gpu, monkeypatch, name):
    if not on_gpu:
        pytest.skip("they are too wide for the interpreter")
    monkeypatch.setattr("chitu.engine.hardware.check_fit", Mock())
    with pytest.raises(Passed):
        start(name, mtp_size=1 if name == "Qwen3-8B" else 2)


@pytest.mark.parametrize(
    ("kernel", "op", "damage"),
    [
        ("_norm", "norm", {"WIDTH": 8}),
        ("_gemm", "linear", {"OPERAND": tl.int8}),  # which does not compile
        ("_prepare_qkv", "prepare_qkv", {"PAGE": 8}),  # only the cache shows it
        ("_attend", "attend", {"WINDOW": 5}),
        ("_route", "route", {"NORMALIZE": False}),
        ("_combine", "experts", {"HELD": 2}),
        ("_gumbel_scores", "sample", {"VOCABULARY": 100}),
    ],
)
def test_a_broken_kernel_stops_the_start_and_is_named(
    start, monkeypatch, tmp_path, kernel, op, damage
):
    def broken(gpu, own, *arguments, **constants):
        launch(gpu, own, *arguments, **constants | (damage if own.fn.__name__ == kernel else {}))

    launch = Gpu.launch
    monkeypatch.setattr(Gpu, "launch", broken)
    folder = save_checkpoint(tmp_path, "qwen3_moe", norm_topk_prob=True)
    with pytest.raises(ChituError, match=rf"check of the op {op} \(Triton kernels: [^)]*{kernel}"):
        start(folder)
