"""The check that a GPU passes before anything is downloaded."""

import logging

import pytest
import torch
import triton.language as tl

pytest.importorskip("transformers")
pytest.importorskip("gguf")

from chitu.errors import ChituError
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.kernels import GpuOps
from support.checkpoints import FAMILIES, save_checkpoint
from support.gguf_files import quantised_llama


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(run_check, on_gpu, tmp_path, caplog, family):
    if not on_gpu and family not in ("glm_moe_dsa", "qwen3_5_text", "deepseek_v4", "gpt2"):
        pytest.skip("the interpreter is slow, and other families reach every op")
    caplog.set_level(logging.INFO)
    run_check(save_checkpoint(tmp_path, family))
    assert "GPU ops match the reference" in caplog.text


def test_many_experts_do_not_tie_in_bfloat16(run_check, tmp_path):
    folder = save_checkpoint(tmp_path, "qwen3_moe", num_experts=256, num_experts_per_tok=10)
    run_check(folder, dtype="bfloat16")


def test_an_indexer_that_ignores_its_scores_is_found(run_check, monkeypatch, tmp_path):
    def wrong_in_one_row(ops, q, *rest):
        chosen = right(ops, q, *rest)
        chosen[0] = torch.arange(chosen.shape[1])
        return chosen

    right = GpuOps.indexer_topk
    monkeypatch.setattr(GpuOps, "indexer_topk", wrong_in_one_row)
    with pytest.raises(ChituError, match=r"check of the op indexer_topk.*: 1 of \d+ rows differ"):
        run_check(save_checkpoint(tmp_path, "glm_moe_dsa"))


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


@pytest.mark.parametrize("garbage", [-7.0, float("nan")])
def test_sampling_ends_whatever_a_broken_kernel_scored(run_check, monkeypatch, tmp_path, garbage):
    def broken(gpu, own, grid, *arguments, **constants):
        if own.fn.__name__ == "_best_in_top_p":
            arguments[4].fill_(garbage)  # the scores
        launch(gpu, own, grid, *arguments, **constants)

    launch = Gpu.launch
    monkeypatch.setattr(Gpu, "launch", broken)
    with pytest.raises(ChituError, match="check of the op sample"):
        run_check(save_checkpoint(tmp_path, "llama"))
