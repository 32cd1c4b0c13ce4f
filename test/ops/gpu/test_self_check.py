"""The check that a GPU passes before anything is downloaded."""

import logging

import pytest
import triton.language as tl

pytest.importorskip("transformers")
pytest.importorskip("gguf")

from chitu.errors import ChituError
from chitu.ops.gpu.device import Gpu
from support.checkpoints import FAMILIES, save_checkpoint
from support.gguf_files import quantised_llama


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(run_check, on_gpu, tmp_path, caplog, family):
    if not on_gpu and family not in ("glm_moe_dsa", "qwen3_5_text", "deepseek_v4", "gpt2"):
        pytest.skip("the interpreter is slow, and other families reach every op")
    caplog.set_level(logging.INFO)
    run_check(save_checkpoint(tmp_path, family))
    assert "GPU ops match the reference" in caplog.text


def test_a_gguf_file_passes(run_check, tmp_path):
    run_check(quantised_llama(tmp_path, "Q4_K", "Q6_K")[0])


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
    run_check, monkeypatch, tmp_path, kernel, op, damage
):
    def broken(gpu, own, *arguments, **constants):
        launch(gpu, own, *arguments, **constants | (damage if own.fn.__name__ == kernel else {}))

    launch = Gpu.launch
    monkeypatch.setattr(Gpu, "launch", broken)
    folder = save_checkpoint(tmp_path, "qwen3_moe", norm_topk_prob=True)
    with pytest.raises(ChituError, match=rf"check of the op {op} \(Triton kernels: [^)]*{kernel}"):
        run_check(folder)
