"""The Triton attention against the reference."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.batch import AttentionMetadata, AttentionPart, Span
from chitu.ops.gpu import latents
from chitu.ops.gpu.checks import batch_of, for_reference
from chitu.ops.reference import Ops
from chitu.ops.triton.attention import Schedule
from chitu.ops.types import PagedCache, QKOptions
from support.matrices import packed, weights_in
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


def step_on(ops, spans, heads, entry, dtype):
    """A batch, and a cache of noise on scattered pages."""
    torch.manual_seed(0)
    table = torch.randperm(3 * 40, dtype=torch.int32).view(3, -1)
    data, place = torch.randn(table.numel(), heads, 8, entry).to(dtype), ops.device.torch_device
    cache = PagedCache(data.to(place), table.to(place), table.numpy())
    return batch_of(ops.device, spans, AttentionMetadata(recorded=False), {}), cache


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("rotated", "interleaved"), [(0, False), (6, True), (22, False)])
@pytest.mark.parametrize("cache_dtype", [F32, FP8])
def test_queries_and_keys_are_prepared_in_one_kernel(
    gpu_ops, normed, rotated, interleaved, cache_dtype
):
    ops = gpu_ops(F32)
    batch, cache = step_on(ops, [Span(2, 70, 1), Span(0, 5, 40)], 2, 44, cache_dtype)
    noise = partial(torch.randn, device=ops.device.torch_device)
    q, k, v = noise(41, 10, 22).split([6, 2, 2], 1)
    k = k.clone()  # with rows of its own
    norms, table = (noise(22), noise(22)), noise(80, rotated)
    how = QKOptions(
        norms if normed else None, 0.1, table if rotated else None, interleaved, (2.0, 0.25)
    )
    given = for_reference(args := (q[:, ::2], k, v, how, batch, cache))
    assert_close(ops.prepare_qkv(*args).cpu(), Ops().prepare_qkv(*given))
    assert_close(cache.data.cpu().float(), given[-1].data.float())


@pytest.mark.parametrize(
    ("spans", "expands"),
    [
        ([Span(1, 300, 1), Span(0, 0, 50), Span(2, 13, 70)], True),
        ([Span(0, 300, 17)], False),  # too few queries to pay for expanding so many keys
    ],
)
@pytest.mark.parametrize(("format_", "cache_dtype"), [(F32, F32), ("int8", FP8)])
def test_prompts_attend_to_expanded_latents(
    gpu_ops, monkeypatch, spans, expands, format_, cache_dtype
):
    monkeypatch.setattr(latents, "MAX_TOKENS", 100)  # each prompt apart, and two heads at a time
    monkeypatch.setattr(latents, "MAX_EXPANDED", 180)
    ops = gpu_ops(F32)
    batch, cache = step_on(ops, spans, 1, 48 + 6, cache_dtype)
    q = torch.randn(len(batch.slots), 3, 16 + 6, device=ops.device.torch_device)
    sources = [[weights_in(format_, *shape) for _ in range(3)] for shape in [(48, 16), (12, 48)]]
    ours, theirs = (
        [[packed(o, s, None, F32) for s in each] for each in sources] for o in (ops, Ops())
    )
    expected = Ops().attend_to_latents(
        for_reference(q), *theirs, *for_reference((batch, cache)), 0.2
    )
    got = ops.attend_to_latents(q, *ours, batch, cache, 0.2)
    assert_close(got.cpu(), expected, atol=2e-5, rtol=0)
    assert len(batch.attn_metadata.prefill.plan(latents.Expansion, None).groups) == 2 * expands


def test_a_context_is_split_by_its_length_at_each_step(gpu):
    """In a graph, whose tables can't grow."""
    schedule = Schedule(gpu, tokens=4, budget=16)
    for lengths, expected in [([9000, 10, 1000], [14, 1, 1]), ([10, 20], [1, 1]), ([300], [2])]:
        schedule.refill(AttentionPart(True, range(3), [Span(0, n - 1, 1) for n in lengths]))
        first_rows = [tile[0] for tile in schedule.tiles.tolist() if tile[1]]
        assert [first_rows.count(row) for row in range(len(lengths))] == expected
        assert schedule.tiles.shape == (3 + 16, 6)
