"""The adapters: on a GPU with the libraries themselves, and otherwise with strict stand-ins."""

import logging
import os
import re
import sysconfig
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from chitu.compat.translation import config_for
from chitu.errors import ChituError
from chitu.ops.batch import AttentionMetadata, AttentionPart, Span
from chitu.ops.gpu import select
from chitu.ops.gpu.attention import AttentionProblem
from chitu.ops.gpu.device import Interpreter
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionSpec
from support.draws import FILTERS, draws
from support.gpus import Dataless
from support.libraries import STAND_INS, Prefill, Wrapper
from support.sequences import Sequences

F16, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
GQA, MLA = AttentionSpec(6, 2, 64, range(64, 128)), AttentionSpec(3, 1, 576, range(512))
CAPPED, BIDIRECTIONAL = replace(GQA, soft_cap=1.5), replace(GQA, causal=False)


def install(monkeypatch, *modules):
    def find(name):
        if name not in modules:
            raise ModuleNotFoundError(name=name)
        return STAND_INS[name]

    monkeypatch.setattr(select, "import_module", find)


@pytest.fixture
def need(on_gpu, monkeypatch):
    return pytest.importorskip if on_gpu else partial(install, monkeypatch)


@pytest.mark.parametrize(
    ("name", "heads", "page_size", "cache", "window"),
    [
        ("flash_infer", GQA, 16, F16, None),
        ("flash_infer", GQA, 7, FP8, 50),
        ("flash_infer", MLA, 16, F16, None),
        ("flash_infer", CAPPED, 16, F16, 50),
        ("flash_mla", MLA, 64, BF16, None),
        ("ref", replace(CAPPED, causal=False), 5, F16, 50),
        ("ref", GQA, 5, FP8, 50),
    ],
)
def test_attention(gpu, need, name, heads, page_size, cache, window):
    dtype, close = (BF16, 3e-2) if cache == BF16 else (F16, 4e-3)
    problem = AttentionProblem(gpu, heads, dtype, cache, page_size, False)
    if library := select.LIBRARIES.get(name):
        need(library.module)
        if name == "flash_mla" and gpu.arch != "sm_90":
            pytest.skip("it is for sm_90")
    ops = GpuOps(gpu, dtype, select.choose_attention(name, problem), fp8_products=False)
    shape = (heads.queries, heads.cached, heads.key, heads.values, page_size)
    ours, theirs = (Sequences([4, 47, 300], *shape, cache, window) for _ in range(2))
    for each in (ours, theirs):
        each.how += (heads.soft_cap, heads.causal)
        each.cache.data.zero_()  # libraries may read a whole page, and mask it afterwards
        each.step(Ops(), {2: (0, 236)})
    eager, graph = AttentionMetadata(recorded=False), AttentionMetadata(recorded=True)
    for spans, attn_metadata, padding in [
        ({0: (0, 1), 1: (0, 21), 2: (236, 255)}, eager, 0),
        ({0: (1, 3), 2: (255, 256), 1: (21, 39)}, eager, 0),
        ({1: (39, 40), 2: (256, 260)}, graph, 3 * ops.can_record),
        ({0: (3, 4), 1: (40, 46), 2: (260, 261)}, graph, 0),
    ]:
        expected = theirs.step(Ops(), spans)
        assert_close(ours.step(ops, spans, attn_metadata, padding), expected, atol=close, rtol=0)


def test_flashinfer_decodes_from_a_list_of_pages_on_the_device():
    """It would wait to copy that list from the host, or the lengths from the device."""
    library, problem = Mock(), AttentionProblem(Dataless(), GQA, F16, F16, 16, False)
    decode, _ = select.LIBRARIES["flash_infer"].kernels(library, problem)
    part, cache = AttentionPart(True, range(1), [Span(0, 20, 1)]), Mock(host_table=np.zeros((1, 2)))
    decode(Mock(part=part, cache=cache, window=None), None)
    tables = library.BatchDecodeWithPagedKVCacheWrapper.return_value.plan.call_args.args[:3]
    assert [table.is_meta for table in tables] == [False, True, False]


@pytest.mark.parametrize("filters", FILTERS)
def test_flashinfers_filters_give_the_same_tokens(gpu, need, filters):
    need("flashinfer")
    config = config_for("Qwen3-8B", attn_type="triton", flashinfer_sampling=True)
    ops, logits, how = (
        select.select_gpu_ops(gpu, config, GQA, False),
        torch.randn(70, 50),
        draws(70, **filters),
    )
    assert ops.sample(logits.to(gpu.torch_device), how).cpu().equal(Ops().sample(logits, how))


H100 = AttentionProblem(Interpreter(), GQA, BF16, BF16, 16, False)


@pytest.mark.parametrize(
    ("installed", "changes", "chosen", "said"),
    [
        ([], {}, "triton", "skipping flash_infer, which needs flashinfer installed"),
        (STAND_INS, {}, "flash_infer", "skipping flash_mla"),
        (STAND_INS, {"drafts_on_device": True}, "flash_infer", "Triton's decode attention"),
        (STAND_INS, {"heads": MLA, "page_size": 64}, "flash_mla", "Triton's prefill attention"),
        (STAND_INS, {"heads": MLA}, "flash_infer", "needs infer.page_size=64"),
        (STAND_INS, {"heads": MLA, "cache_dtype": FP8}, "triton", "a 16-bit cache for MLA"),
        (STAND_INS, {"heads": BIDIRECTIONAL, "page_size": 256}, "triton", "causal attention"),
        (STAND_INS, {"heads": replace(MLA, soft_cap=1.5), "page_size": 64}, "triton", "soft cap"),
    ],
)
def test_auto_takes_the_best_that_is_installed_and_fits(
    monkeypatch, caplog, installed, changes, chosen, said
):
    install(monkeypatch, *installed)
    caplog.set_level(logging.INFO)
    assert select.choose_attention("auto", replace(H100, **changes)).name == chosen
    assert said in caplog.text


def test_a_library_refuses_an_option_that_its_layer_did_not_declare(monkeypatch):
    install(monkeypatch, "flashinfer")
    backend = select.choose_attention("flash_infer", H100)
    with pytest.raises(AssertionError):
        backend.decode(Mock(soft_cap=0.0, causal=False), None)


@pytest.mark.parametrize("fault", ["does not compile", "is wrong", "is wrong in a graph"])
def test_a_library_that_fails_is_passed_over_with_the_reason(monkeypatch, caplog, fault):
    def run(self, *args, out):
        if fault == "does not compile":
            raise FileNotFoundError("nvcc")
        right(self, *args, out=out)
        if fault == "is wrong" or self.made.use_cuda_graph:
            out[-1, 0] *= -1

    install(monkeypatch, "flashinfer")
    right = Wrapper.run
    monkeypatch.setattr(Wrapper, "run", run)
    reason = {
        "does not compile": "check of attention: FileNotFoundError: nvcc",
        "is wrong": "check of attention: 2 of 438 rows differ",
        "is wrong in a graph": "check of attention in a graph: 1 of 12 rows differ",
    }[fault]
    assert select.choose_attention("auto", H100).name == "triton"
    assert f"skipping flash_infer, which failed its {reason}" in caplog.text
    with pytest.raises(ChituError, match=f"infer.attn_type=flash_infer failed its {reason}"):
        select.choose_attention("flash_infer", H100)


def test_flashinfer_finds_ninja_and_keeps_one_prefill_back_end(monkeypatch):
    def made(self, *args, **kwargs):
        make(self, *args, **kwargs)
        backends.append(self.made.backend)

    install(monkeypatch, "flashinfer")
    monkeypatch.setenv("PATH", "/usr/bin")
    make, backends = Wrapper.__init__, []
    monkeypatch.setattr(Prefill, "__init__", made)
    for cache in (BF16, FP8):
        select.choose_attention("flash_infer", replace(H100, cache_dtype=cache))
    assert backends == ["fa3", "fa2"]
    assert os.get_exec_path() == ["/usr/bin", sysconfig.get_path("scripts")]


def test_flashinfer_attention_can_be_switched_off(monkeypatch):
    install(monkeypatch, *STAND_INS)
    assert select.choose_attention("auto", H100, flashinfer=False).name == "triton"
    with pytest.raises(ChituError, match=r"needs infer\.flashinfer_attention=true"):
        select.choose_attention("flash_infer", H100, flashinfer=False)


@pytest.mark.parametrize(
    ("settings", "heads", "message"),
    [
        ({"attn_type": "flash_infer"}, GQA, 'pip install -e ".[flashinfer]"'),
        ({"attn_type": "flash_mla"}, MLA, "github.com/deepseek-ai/FlashMLA"),
        ({"attn_type": "flash_mla"}, GQA, "flash_mla needs a cache of latents"),
        ({"attn_type": "flash_infer", "dtype": "float32"}, GQA, "needs a 16-bit dtype"),
        ({"flashinfer_sampling": True}, GQA, "infer.flashinfer_sampling=true needs flashinfer"),
    ],
)
def test_one_that_is_missing_or_unfit_is_refused(monkeypatch, settings, heads, message):
    install(monkeypatch)
    with pytest.raises(ChituError, match=re.escape(message)):
        select.select_gpu_ops(Interpreter(), config_for("Qwen3-8B", **settings), heads, False)
