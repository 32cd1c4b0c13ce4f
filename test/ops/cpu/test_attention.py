"""Native paged attention against the reference, and against itself however the work is cut."""

from itertools import pairwise

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.reference import Ops
from chitu.ops.transposed_keys import from_transposed, to_transposed
from chitu.ops.types import Batch, PagedCache
from support.sequences import Sequences

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 1, 45, 200])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 2, range(2, 4), 1),
        (6, 2, 22, range(22, 61), 7),
        (17, 1, 80, range(67), 16),
        (3, 3, 64, range(64, 128), 300),
    ],
)
def test_attention_matches_the_reference(build, native, dtype, window, shape):
    ours, theirs = (Sequences([1, 131, 290], *shape, dtype, window) for _ in range(2))
    # Only these builds round the softmax weights: by 2**-9, and values reach 4.
    rounds = build.startswith(("amx", "avx512_bf16", "neon_bf16"))
    atol = 8e-3 if rounds and dtype == torch.bfloat16 else 2e-5
    assert_close(ours.whole(native), theirs.whole(Ops()), atol=atol, rtol=0)
    assert_close(ours.cache.data.float(), theirs.cache.data.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 400])
@pytest.mark.parametrize("chunk", [1, 3, 50])
def test_chunks_pages_and_threads_leave_the_bits_alone(native, one_thread, dtype, window, chunk):
    length = 700  # long enough for threads to share out one token's blocks
    expected = Sequences([length], 6, 2, 40, range(40, 80), 16, dtype, window).whole(one_thread)
    sequences = Sequences([length], 6, 2, 40, range(40, 80), 5, dtype, window)
    for start in range(0, length, chunk):
        if window:  # pages out of sight go to other requests
            gone = sequences.cache.table[0, : max(start + 1 - window, 0) // 5]
            sequences.cache.data[gone] = torch.nan
        end = min(start + chunk, length)
        assert sequences.step(native, {0: (start, end)}).equal(expected[start:end])


@pytest.mark.parametrize(
    ("heads", "width", "values", "page", "window", "soft_cap"),
    [
        ((11, 11), 32, range(32, 64), 16, None, 0.0),
        ((27, 9), 32, range(32, 64), 32, 150, 0.0),
        ((4, 2), 64, range(64, 128), 16, 40, 2.0),
        ((3, 1), 96, range(96, 192), 48, 70, 0.0),
        ((8, 1), 96, range(64), 16, 21, 0.0),  # latents
    ],
)
def test_a_few_rows_have_the_bits_of_a_whole_prompt(
    native, one_thread, heads, width, values, page, window, soft_cap
):
    """They take several heads together, and some builds read transposed keys without packing."""
    shape = ([290, 290], *heads, width, values, page, torch.bfloat16, window)
    whole, sequences = (Sequences(*shape, soft_cap=soft_cap) for _ in range(2))
    expected = whole.whole(one_thread).view(2, 290, -1)
    if values.start:
        sequences.transposed()
    edges = [0, 1, 3, 30, 31, 33, 36, 40, 124, 127, 129, 134, 255, 256, 257, 280, 287, 289, 290]
    for start, end in pairwise(edges):
        sequences.spoil(max(start + 1 - (window or 290), 0))
        ops = native if end % 2 else one_thread
        y = sequences.step(ops, dict.fromkeys((0, 1), (start, end)))
        assert y.view(2, end - start, -1).equal(expected[:, start:end])


@pytest.mark.parametrize("options", [{"window": None}, {"window": 45, "causal": False}])
@pytest.mark.parametrize(("width", "page"), [(32, 16), (96, 48)])
def test_transposed_keys_leave_the_bits_alone(native, width, page, options):
    shape = ([1, 131, 290], 6, 2, width, range(width, 2 * width), page, torch.bfloat16)
    plain, transposed = Sequences(*shape, **options), Sequences(*shape, **options).transposed()
    assert transposed.whole(native).equal(plain.whole(native))
    in_order, stored = (each.cache.data.view(torch.uint8) for each in (plain, transposed))
    assert to_transposed(in_order).equal(stored) and from_transposed(stored).equal(in_order)


@pytest.mark.parametrize("window", [None, 1, 45])
@pytest.mark.parametrize(
    ("soft_cap", "causal"), [(0.7, True), (50.0, True), (0.0, False), (2.0, False)]
)
def test_a_soft_cap_and_seeing_both_ways(native, one_thread, window, soft_cap, causal):
    """The second step is short, so that threads share out its blocks."""

    def run(ops):
        shape = ([1, 131, 420], 6, 2, 22, range(22, 61), 7, torch.float32, window)
        sequences = Sequences(*shape, soft_cap=soft_cap, causal=causal)
        steps = [{0: (0, 1), 1: (0, 131), 2: (0, 416)}, {2: (416, 420)}]
        return torch.cat([sequences.step(ops, spans) for spans in steps])

    ours = run(native)
    assert_close(ours, run(Ops()), atol=2e-5, rtol=0)
    assert ours.equal(run(one_thread))


@pytest.mark.parametrize("chunk", [1, 50])
def test_chunks_leave_the_bits_of_capped_scores_alone(native, chunk):
    shape = ([300], 6, 2, 40, range(40, 80), 16, torch.bfloat16, None)
    expected, sequences = (
        Sequences(*shape, soft_cap=2.0).whole(native),
        Sequences(*shape, soft_cap=2.0),
    )
    steps = [sequences.step(native, {0: (at, at + chunk)}) for at in range(0, 300, chunk)]
    assert torch.cat(steps).equal(expected)


@pytest.mark.parametrize(
    ("dtype", "heads", "values", "page", "options"),
    [
        (torch.bfloat16, (6, 2), range(40, 80), 16, {}),
        (torch.bfloat16, (2, 2), range(40, 80), 1, {"soft_cap": 2.0}),
        (torch.bfloat16, (6, 2), range(40, 80), 16, {"window": 300}),
        (torch.bfloat16, (17, 1), range(32), 16, {}),  # latents
        (torch.bfloat16, (8, 4), range(32, 64), 16, {"width": 32, "transposed": True}),
        (torch.bfloat16, (6, 1), range(32), 16, {"top_k": 600}),
        (torch.float8_e4m3fn, (6, 2), range(40, 80), 7, {}),
        (torch.float16, (6, 2), range(40, 80), 200, {}),
        (torch.float32, (6, 2), range(40, 80), 16, {"causal": False}),
        (torch.float32, (6, 2), range(40, 80), 7, {"causal": False, "window": 300}),
    ],
)
def test_shared_pages_leave_the_bits_alone(native, one_thread, dtype, heads, values, page, options):
    # For each slot: its length, its rows, an earlier slot, and the tokens that it has from that.
    requests = [
        (900, 1, 0, 0),
        (530, 1, 1, 0),
        (910, 48, 0, 850),
        (700, 4, 0, 300),
        (512, 1, 1, 512),  # it has no block of its own
        (905, 9, 2, 890),
        (590, 30, 1, 520),
        (400, 1, 7, 0),
        (580, 200, 0, 380),
        (300, 2, 0, 120),  # less than a block
        (560, 1, 3, 500),
    ]
    torch.manual_seed(0)
    per_slot, options = 910 // page + 1, dict(options)
    table = torch.randperm(len(requests) * per_slot, dtype=torch.int32).view(-1, per_slot)
    for slot, (_, _, parent, tokens) in enumerate(requests):
        table[slot, : tokens // page] = table[parent, : tokens // page]
    width = options.pop("width", 40)
    data = torch.randn(table.numel(), heads[1], page, max(values.stop, width)).to(dtype)
    cache = PagedCache(data, table, table.numpy(), transposed=options.pop("transposed", False))
    rows = [(slot, at) for slot, (n, new, *_) in enumerate(requests) for at in range(n - new, n)]
    slots, positions = torch.tensor(rows, dtype=torch.int32).T.contiguous()
    q, chosen = torch.randn(len(rows), heads[0], width), None
    if top_k := options.pop("top_k", None):
        lists = [torch.randperm(max(at + 1, top_k))[:top_k].sort().values for _, at in rows]
        chosen = torch.stack(lists).int()

    def attend(ops, which):
        batch = Batch(slots[which], positions[which], slots[which], {})
        own = None if chosen is None else chosen[which]
        y, lse = ops.attend_with_lse(q[which], batch, cache, values, 0.2, chosen=own, **options)
        return torch.cat([y, lse[..., None]], -1)

    alone = torch.cat([attend(one_thread, slots == slot) for slot in range(len(requests))])
    decoding = torch.tensor([requests[slot][1] == 1 for slot, _ in rows])
    for ops in (native, one_thread):
        for which in (slots >= 0, decoding):
            assert attend(ops, which).equal(alone[which])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_the_cache_rounds_as_torch_does(native, dtype):
    torch.manual_seed(0)
    edges = torch.tensor([0.0, 65504, 65519, 65520, 2**-25, 1 + 2**-8, 1 + 2**-11, torch.inf])
    values = torch.cat([torch.randn(999) * torch.logspace(-9, 6, 999), edges, -edges])[None]
    zero = torch.zeros(1, dtype=torch.int32)
    cache = PagedCache(
        torch.zeros(1, 1, 1, values.shape[1], dtype=dtype), zero[None], zero[None].numpy()
    )
    native.write_kv(values[None], Batch(zero, zero, zero, {}), cache, channel=0)
    expected = values.clamp(-448, 448) if dtype.itemsize == 1 else values
    assert cache.data[0, 0].float().equal(expected.to(dtype).float())
