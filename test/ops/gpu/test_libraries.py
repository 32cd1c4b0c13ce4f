"""The adapters: on a GPU with the libraries themselves, and otherwise with strict stand-ins."""

import logging
import os
import re
import sysconfig
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from chitu.compat.translation import config_for
from chitu.errors import ChituError
from chitu.ops.batch import AttentionMetadata, AttentionPart, Span
from chitu.ops.gpu import select
from chitu.ops.gpu.attention import AttentionProblem
from chitu.ops.gpu.checks import check_block_scaled_mm, check_expert_library
from chitu.ops.gpu.device import Interpreter
from chitu.ops.gpu.experts import CutlassFusedMoe, GroupedMm
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.select import ModelTraits
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionSpec, Routing
from chitu.weights.formats.fp8 import FP8Config
from support.draws import FILTERS, draws
from support.gpus import Dataless
from support.libraries import STAND_INS, Prefill, Wrapper
from support.matrices import packed, weights_in
from support.sequences import Sequences

F16, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn
GQA, MLA = AttentionSpec(6, 2, 64, range(64, 128)), AttentionSpec(3, 1, 576, range(512))
BLOCKS = FP8Config(weight_block_size=(128, 128))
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
        select.select_gpu_ops(gpu, config, ModelTraits(GQA)),
        torch.randn(70, 50),
        draws(70, **filters),
    )
    assert ops.sample(logits.to(gpu.torch_device), how).cpu().equal(Ops().sample(logits, how))


def experts_with(ops, fp8, rows, shared):
    """The relative error, with experts that are idle, another rank's, or shared."""
    x, held = torch.randn(rows, 128).bfloat16(), range(1, 4)
    logits = torch.randn(rows, 5) + torch.tensor([0, 0, -9, 0, 0])
    wanted = (torch.arange(rows) % 4 != 3).int()
    ids, weights = Ops().route(logits, None, Routing(chosen=2, shared=shared), wanted)
    sources = [weights_in(BF16, 128, 128) for _ in range(3 * (len(held) + shared))]
    sources = [BLOCKS.imitate("", source) for source in sources] if fp8 else sources
    ours, theirs = ([packed(each, s) for s in sources] for each in (ops, Ops()))
    got = ops.experts(*(each.to(ops.device.torch_device) for each in (x, ids, weights)), ours, held)
    expected = Ops().experts(x.float(), ids, weights, theirs, held)
    return (got.cpu() - expected).norm() / expected.norm()


@pytest.mark.parametrize("shared", [False, True])
def test_torch_takes_the_bfloat16_experts_of_a_large_step(gpu, gpu_ops, shared):
    ops = gpu_ops(BF16, expert_libraries=[GroupedMm(gpu)])
    with patch.object(functional, "grouped_mm", side_effect=functional.grouped_mm) as grouped_mm:
        assert experts_with(ops, False, 9, shared) < 0.01 and not grouped_mm.called
        assert experts_with(ops, False, 130, shared) < 0.01 and grouped_mm.called
    check_expert_library(ops, fp8=False)


@pytest.mark.parametrize("shared", [False, True])
def test_flashinfer_takes_the_fp8_experts_of_a_large_step(gpu, need, on_gpu, shared):
    if on_gpu and not find_spec("flashinfer_jit_cache"):
        pytest.skip("without flashinfer-jit-cache, its experts take too long to compile")
    need("flashinfer")
    config = config_for("DeepSeek-R1", attn_type="triton", flashinfer_experts=True)
    ops = select.select_gpu_ops(gpu, config, ModelTraits(None, has_experts=True))
    kind, call = CutlassFusedMoe, CutlassFusedMoe.__call__
    with patch.object(kind, "__call__", autospec=True, side_effect=call) as library:
        assert experts_with(ops, True, 9, shared) < 0.06 and not library.called
        assert experts_with(ops, True, 130, shared) < 0.06 and library.called


def test_cublas_takes_fp8_blocks_in_the_layout_that_torch_asks_for(
    gpu, gpu_ops, on_gpu, monkeypatch
):
    def by_hand(a, b, a_scales, a_kind, b_scales, b_kind, **options):
        meta = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
            for x in (a, b, a_scales, b_scales)
        ]
        scaled_mm(*meta[:3], a_kind, meta[3], b_kind, **options)  # torch's own checks
        b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return ((a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * b_scales)).to(BF16)

    if gpu.arch != "sm_90":
        pytest.skip("it is for sm_90")
    scaled_mm = functional.scaled_mm
    monkeypatch.setattr(
        functional, "scaled_mm", spy := Mock(side_effect=scaled_mm if on_gpu else by_hand)
    )
    check_block_scaled_mm(gpu_ops(BF16, fp8_products=True, block_scaled_mm=True))
    assert spy.called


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
        backend.decode(Mock(soft_cap=1.5, causal=True), None)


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
        ({"flashinfer_experts": True}, GQA, "infer.flashinfer_experts=true needs an sm_90 GPU"),
        ({"flashinfer_sampling": True}, GQA, "infer.flashinfer_sampling=true needs flashinfer"),
    ],
)
def test_one_that_is_missing_or_unfit_is_refused(monkeypatch, settings, heads, message):
    install(monkeypatch)
    with pytest.raises(ChituError, match=re.escape(message)):
        select.select_gpu_ops(Interpreter(), config_for("Qwen3-8B", **settings), ModelTraits(heads))
