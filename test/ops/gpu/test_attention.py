"""The Triton attention against the reference."""

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.batch import AttentionMetadata
from chitu.ops.reference import Ops
from support.sequences import Sequences

F32, F16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
CLOSE = {F32: 2e-5, F16: 4e-3, BF16: 3e-2}  # weights and results are rounded, and values reach 4


@pytest.mark.parametrize(
    ("dtype", "cache", "window", "shape"),
    [
        (F32, F32, None, (1, 1, 2, range(2, 4), 1)),
        (F16, FP8, 45, (6, 2, 22, range(22, 61), 7)),
        (F16, F16, 1, (3, 3, 64, range(64, 128), 300)),
        (F16, F16, None, (19, 1, 80, range(64), 16)),  # latents, and more heads than a tile has
        (F16, FP8, 70, (5, 1, 40, range(27), 16)),
        (BF16, BF16, None, (2, 1, 576, range(512), 64)),
        (BF16, FP8, None, (7, 1, 128, range(128, 256), 16)),
    ],
)
def test_prompts_chunks_drafts_and_single_tokens(gpu_ops, dtype, cache, window, shape):
    ours, theirs = (Sequences([4, 47, 150], *shape, cache, window) for _ in range(2))
    ops, graph = gpu_ops(dtype), AttentionMetadata(recorded=True)
    for spans, *recording in [
        ({0: (0, 1), 1: (0, 21), 2: (0, 70)},),
        ({0: (1, 3), 1: (21, 39), 2: (70, 144)},),
        ({2: (144, 145)},),  # alone, so its context is split
        ({1: (39, 40), 2: (145, 149)}, graph, 3),
        ({0: (3, 4), 1: (40, 46), 2: (149, 150)}, graph, 0),
    ]:
        expected = theirs.step(Ops(), spans)
        assert_close(ours.step(ops, spans, *recording), expected, atol=CLOSE[dtype], rtol=0)
    stored = (each.cache.data.float().cpu() for each in (ours, theirs))
    assert_close(*stored, atol=1e-7, rtol=0, equal_nan=True)  # float16 loses the very least


@pytest.mark.parametrize("processors", [1, 3, 500])
def test_any_number_of_splits_reads_only_the_window(gpu, gpu_ops, monkeypatch, processors):
    monkeypatch.setattr(gpu, "processors", processors)
    ours, theirs = (Sequences([300], 4, 2, 16, range(16, 32), 5, F32, 200) for _ in range(2))
    for each in (ours, theirs):
        each.step(Ops(), {0: (0, 297)})
        each.cache.data[each.cache.table[0, : (298 - 200) // 5]] = torch.nan
    expected = theirs.step(Ops(), {0: (297, 300)})
    assert_close(ours.step(gpu_ops(F32), {0: (297, 300)}), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize(("soft_cap", "causal"), [(1.5, True), (0.0, False), (1.5, False)])
def test_soft_caps_and_bidirectional_attention(gpu_ops, window, soft_cap, causal):
    ours, theirs = (Sequences([5, 45], 2, 1, 16, range(16, 32), 7, F32, window) for _ in range(2))
    for each in (ours, theirs):
        each.how += (soft_cap, causal)
    for spans in [{0: (0, 5), 1: (0, 35)}, {1: (35, 45)}]:  # the second one's context is split
        expected = theirs.step(Ops(), spans)
        assert_close(ours.step(gpu_ops(F32), spans), expected, atol=2e-5, rtol=0)
