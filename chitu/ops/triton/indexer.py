"""The indexer in Triton: it picks the cache entries that sparse attention reads."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import (
    as_bytes_if_fp8,
    as_type,
    await_inputs,
    dot,
    load_channels,
    tile_side,
)
from chitu.ops.types import Batch, PagedCache

MAX_SCORES = 1 << 26  # that are held at once


def indexer_topk(
    gpu: Gpu, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, top_k: int
) -> Tensor:
    """The work follows each row's own length, though a graph has room for the longest."""
    (rows, heads, width), table, data = q.shape, cache.table, as_bytes_if_fp8(cache.data)
    capacity, sizes = table.shape[1] * data.shape[2], {"STRIDE": cache.stride, "TOP_K": top_k}
    chunk = max(min(MAX_SCORES // capacity, rows), 1)
    chosen, ranks = gpu.empty((rows, top_k), torch.int32), gpu.empty((chunk, capacity), torch.int32)
    splits = min(triton.cdiv(4 * gpu.processors, chunk), triton.cdiv(capacity, 256))
    for first in range(0, rows, chunk):
        count = min(chunk, rows - first)
        gpu.launch(
            _indexer_scores,
            (count, splits),
            *(q, *q.stride()[:2], weights, weights.stride(0), batch.slots, batch.positions, first),
            *(table, table.stride(0), data, data.stride(0), data.stride(2), ranks, capacity),
            PAGE=data.shape[2],
            HEADS=heads,
            PADDED_HEADS=tile_side(heads),
            WIDTH=width,
            PADDED=tile_side(width),
            KEYS=64,
            num_stages=2,
            **sizes,
        )
        arguments = (ranks, capacity, batch.positions, first, chosen)
        gpu.launch(_radix_topk, (count,), *arguments, BLOCK=1024, num_warps=8, **sizes)
    return chosen


@triton.jit(
    do_not_specialize=["first_row", "table_row", "capacity"],
    do_not_specialize_on_alignment=["slots", "positions", "table"],
)
def _indexer_scores(
    q: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    weights: tl.tensor,
    weights_row: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    first_row: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    cache: tl.tensor,
    cache_page: tl.tensor,
    cache_entry: tl.tensor,
    ranks: tl.tensor,
    capacity: tl.tensor,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A rank is an integer that sorts as its score does."""
    await_inputs()
    row, head = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, PADDED_HEADS)
    count = (tl.load(positions + row) + 1) // STRIDE
    if count <= TOP_K:
        return
    table += tl.load(slots + row) * table_row
    ranks += tl.program_id(0).to(tl.int64) * capacity
    queries = load_channels(q + row * q_row + head * q_head, head < HEADS, 0, WIDTH, PADDED)
    weight = tl.load(weights + row * weights_row + head, mask=head < HEADS, other=0.0)
    for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        seen = first + tl.arange(0, KEYS)
        page = tl.load(table + seen // PAGE, mask=seen < count, other=0).to(tl.int64)
        entries = cache + page * cache_page + seen % PAGE * cache_entry
        keys = as_type(load_channels(entries, seen < count, 0, WIDTH, PADDED), q.dtype.element_ty)
        products = dot(queries, tl.trans(keys), tl.zeros((PADDED_HEADS, KEYS), tl.float32))
        scores = tl.sum(tl.maximum(products, 0.0) * weight.to(tl.float32)[:, None], 0)
        bits = scores.to(tl.int32, bitcast=True)
        tl.store(ranks + seen, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), mask=seen < count)


@triton.jit(
    do_not_specialize=["first_row", "capacity"], do_not_specialize_on_alignment=["positions"]
)
def _radix_topk(
    ranks: tl.tensor,
    capacity: tl.tensor,
    positions: tl.tensor,
    first_row: tl.tensor,
    chosen: tl.tensor,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Finds the lowest rank that gets in, four bits at a time."""
    await_inputs()
    row = (first_row + tl.program_id(0)).to(tl.int64)
    count, lane = (tl.load(positions + row) + 1) // STRIDE, tl.arange(0, BLOCK)
    ranks += tl.program_id(0).to(tl.int64) * capacity
    chosen += row * TOP_K
    if count <= TOP_K:
        for first in range(0, TOP_K, BLOCK):
            number = first + lane
            tl.store(chosen + number, tl.where(number < count, number, -1), mask=number < TOP_K)
        return
    threshold, above = tl.full((), -(2**31), tl.int64), tl.zeros((), tl.int32)
    for digit in range(8):
        thresholds = threshold + (tl.arange(0, 16).to(tl.int64) << (28 - 4 * digit))
        reaching = tl.zeros((16,), tl.int32)
        for first in range(0, count, BLOCK):
            rank = tl.load(ranks + first + lane, mask=first + lane < count, other=0)
            passes = (rank[None, :] >= thresholds.to(tl.int32)[:, None]) & (first + lane < count)[
                None, :
            ]
            reaching += tl.sum(passes.to(tl.int32), 1)
        threshold = tl.max(tl.where(reaching >= TOP_K, thresholds, threshold), 0)
        above = tl.maximum(above, tl.max(tl.where(reaching < TOP_K, reaching, 0), 0))
    listed, ties = tl.zeros((), tl.int32), TOP_K - above
    for first in range(0, count, BLOCK):
        real = first + lane < count
        rank = tl.load(ranks + first + lane, mask=real, other=0)
        tied = (real & (rank == threshold)).to(tl.int32)
        taken = ((real & (rank > threshold)) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))).to(
            tl.int32
        )
        tl.store(chosen + listed + tl.cumsum(taken, 0) - 1, first + lane, mask=taken != 0)
        listed, ties = listed + tl.sum(taken, 0), ties - tl.sum(tied, 0)
