"""Paged attention in Triton, and the indexer that picks sparse attention's entries.

One kernel serves prefill, decode and drafts, on heads or on MLA's latents. A program takes a few
tokens of one slot, times the query heads that share a KV head. With too few programs to fill the
GPU, several split a context between them, and their results are merged.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.batch import AttentionPart
from chitu.ops.gpu.attention import AttentionArgs, Phase
from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import (
    FLOAT32_TILE,
    Tile,
    as_bytes_if_fp8,
    as_type,
    dot,
    from_fp8,
    store_as,
    tile_for,
)
from chitu.ops.types import AttentionState, Batch, PagedCache

MAX_SPLITS = 32
MAX_SCORES = 1 << 26  # that the indexer holds at once
LOWEST = tl.constexpr(-1e30)  # below any score, but finite, so that subtracting it gives no NaN
LN_2 = tl.constexpr(math.log(2))


class QueryTiles:
    """Which rows each program takes. A graph has a tile for every row, and some stay empty."""

    def __init__(self, gpu: Gpu, tokens: int) -> None:
        self._gpu, self._tokens = gpu, tokens
        self.tiles: Tensor | None = None  # int32 [tiles, 3]: first row, rows, the run's last row

    def refill(self, part: AttentionPart) -> None:
        tiles, row = [], 0
        for span in part.spans:
            end = row + span.rows
            firsts = range(row, end, self._tokens)
            tiles += [(first, min(end - first, self._tokens), end - 1) for first in firsts]
            row = end
        tiles.reverse()  # late tokens take longest, so they start first
        spare = [(0, 0, 0)] * (len(part.rows) - len(tiles) if part.recorded else 0)
        table = self._gpu.upload(np.array(tiles + spare, np.int32))
        self.tiles = self.tiles.copy_(table) if part.recorded and self.tiles is not None else table


def attend(
    gpu: Gpu, phase: Phase, args: AttentionArgs, into: AttentionState | None = None
) -> Tensor:
    q, heads, table = args.q, args.heads, args.cache.table
    rows, width, group = len(q), len(heads.values), heads.queries // heads.cached
    tile = _tile(gpu, phase, args)
    tile_heads = min(group, tile.rows)
    tokens = tile.rows // tile_heads if args.chosen is None else 1
    tiles = args.part.plan(("tiles", tokens), lambda: QueryTiles(gpu, tokens)).tiles
    assert tiles is not None
    grid = (len(tiles), heads.cached * triton.cdiv(group, tile_heads))
    splits = min(max(2 * gpu.processors // math.prod(grid), 1), MAX_SPLITS)

    # A key is read in two runs of channels, as a tile's sides are powers of two: 576 is 512 + 64.
    front = max(1 << heads.key.bit_length() - 1, 16)
    back = _tile_side(heads.key - front) if heads.key > front else 0
    y, merged_lse = into or (gpu.empty((rows, heads.queries, width), q.dtype), None)
    parts, lse = y, merged_lse
    if splits > 1:
        parts = gpu.empty((rows, heads.queries, splits, width), torch.float32)
        lse = gpu.empty((rows, heads.queries, splits), torch.float32)
    data = as_bytes_if_fp8(args.cache.data)
    gpu.launch(
        _attend,
        (*grid, splits),
        *(q, *q.stride()[:2], args.slots, args.positions, tiles, table, table.stride(0)),
        *(data, *data.stride()[:3], parts, lse, args.scale * math.log2(math.e)),
        args.chosen,
        TOP_K=0 if args.chosen is None else args.chosen.shape[1],
        STRIDE=args.cache.stride,
        WINDOW=args.window or 0,
        CAP=args.soft_cap * math.log2(math.e),
        CAUSAL=args.causal,
        PAGE=data.shape[2],
        QUERIES=heads.queries,
        GROUP=group,
        TILE_HEADS=tile_heads,
        KEY=heads.key,
        FRONT=front,
        BACK=back,
        VALUES_FROM=heads.values.start,
        VALUE=width,
        PADDED_VALUE=_tile_side(width),
        ROWS=tile.rows,
        KEYS=tile.columns,
        **tile.options,
    )
    if splits > 1:
        lines, each = rows * heads.queries, max(256 // _tile_side(width), 1)
        sizes = {
            "VALUE": width,
            "PADDED_VALUE": _tile_side(width),
            "SPLITS": MAX_SPLITS,
            "LINES": each,
        }
        arguments = (parts, lse, y, merged_lse, lines, splits)
        gpu.launch(_merge_splits, (triton.cdiv(lines, each),), *arguments, **sizes)
    return y


def merge_with_sinks(
    gpu: Gpu, own: AttentionState, other: AttentionState | None, sinks: Tensor
) -> None:
    rows, heads, width = own.y.shape
    lines, each = rows * heads, max(2048 // _tile_side(width), 1)
    sizes = {"HEADS": heads, "VALUE": width, "PADDED_VALUE": _tile_side(width), "LINES": each}
    arguments = (*own, *(other or (None, None)), sinks, lines)
    gpu.launch(_merge_with_sinks, (triton.cdiv(lines, each),), *arguments, **sizes)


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
            PADDED_HEADS=_tile_side(heads),
            WIDTH=width,
            PADDED=_tile_side(width),
            KEYS=64,
            num_stages=2,
            **sizes,
        )
        arguments = (ranks, capacity, batch.positions, first, chosen)
        gpu.launch(_radix_topk, (count,), *arguments, BLOCK=1024, num_warps=8, **sizes)
    return chosen


def _tile(gpu: Gpu, phase: Phase, args: AttentionArgs) -> Tile:
    if args.q.dtype == torch.float32:
        return FLOAT32_TILE
    return tile_for(gpu, phase if len(args.values) <= 128 else f"{phase} wide")


def _tile_side(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), 16)


@triton.jit
def _load_channels(
    lines: tl.tensor, mask: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    """SIDE channels of each line from FIRST on, with zeros from END on."""
    channel = FIRST + tl.arange(0, SIDE)[None, :]
    if FIRST + SIDE > END:
        values = tl.load(lines[:, None] + channel, mask=mask[:, None] & (channel < END), other=0)
    else:
        values = tl.load(lines[:, None] + channel, mask=mask[:, None], other=0)
    if lines.dtype.element_ty == tl.uint8:
        values = from_fp8(values)
    return values


@triton.jit(
    do_not_specialize=["table_row"], do_not_specialize_on_alignment=["slots", "positions", "table"]
)
def _attend(
    q: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    cache: tl.tensor,
    cache_page: tl.tensor,
    cache_head: tl.tensor,
    cache_entry: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    chosen: tl.tensor,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUES_FROM: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """An online softmax. `scale` and CAP are for scores in base 2, but `lse` is in base e."""
    TYPE: tl.constexpr = q.dtype.element_ty
    tile = tiles + 3 * tl.program_id(0)
    first_row, tokens = tl.load(tile), tl.load(tile + 1)
    if tokens == 0:
        return
    sets: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS
    cached_head, line = tl.program_id(1) // sets, tl.arange(0, ROWS)
    token, member = line // TILE_HEADS, tl.program_id(1) % sets * TILE_HEADS + line % TILE_HEADS
    real = (token < tokens) & (member < GROUP)
    row, head = first_row.to(tl.int64) + token, cached_head * GROUP + member
    start = tl.load(positions + first_row)
    position = start + token
    table += tl.load(slots + first_row) * table_row
    cache += cached_head.to(tl.int64) * cache_head

    queries = q + row * q_row + head * q_head
    q_front = _load_channels(queries, real, 0, KEY, FRONT)
    if BACK:
        q_back = _load_channels(queries, real, FRONT, KEY, BACK)

    low = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else start * 0
    high = (start + tokens) // STRIDE
    if not CAUSAL:
        high = (tl.load(positions + tl.load(tile + 2)) + 1) // STRIDE
        if WINDOW:
            high = tl.minimum(high, start + tokens - 1 + WINDOW)
    if chosen is not None:  # then the tile has one token
        high = tl.minimum(high, TOP_K)
    share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
    low += tl.program_id(2) * share
    high = tl.minimum(high, low + share)
    top, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, PADDED_VALUE), tl.float32)
    for first in range(low, high, KEYS):
        seen = first + tl.arange(0, KEYS)
        number = seen
        if chosen is not None:
            number = tl.load(
                chosen + first_row.to(tl.int64) * TOP_K + seen, mask=seen < high, other=0
            )
        page = tl.load(table + number // PAGE, mask=seen < high, other=0).to(tl.int64)
        entries = cache + page * cache_page + number % PAGE * cache_entry
        keys = as_type(_load_channels(entries, seen < high, 0, KEY, FRONT), TYPE)
        scores = dot(q_front, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32))
        if BACK:
            rest = as_type(_load_channels(entries, seen < high, FRONT, KEY, BACK), TYPE)
            scores = dot(q_back, tl.trans(rest), scores)
        scores *= scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # which is tanh
        if CAUSAL:
            visible = seen[None, :] < tl.minimum((position + 1) // STRIDE, high)[:, None]
        elif WINDOW:
            visible = seen[None, :] < tl.minimum(position + WINDOW, high)[:, None]
        else:
            visible = seen[None, :] < high
        if WINDOW:
            visible &= seen[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        if VALUES_FROM == 0 and VALUE == FRONT:  # a latent is its own value
            values = keys
        else:
            end: tl.constexpr = VALUES_FROM + VALUE
            values = as_type(
                _load_channels(entries, seen < high, VALUES_FROM, end, PADDED_VALUE), TYPE
            )
        sums = dot(as_type(weights, TYPE), values, sums * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # a row with no key in this split: its lse is LOWEST
    part = (row * QUERIES + head) * tl.num_programs(2) + tl.program_id(2)
    channel = tl.arange(0, PADDED_VALUE)[None, :]
    at = parts + part[:, None] * VALUE + channel
    store_as(at, sums / total[:, None], real[:, None] & (channel < VALUE))
    if lse is not None:
        tl.store(lse + part, top * LN_2 + tl.log(total), mask=real)


@triton.jit(do_not_specialize=["lines", "splits"])
def _merge_splits(
    parts: tl.tensor,
    lse: tl.tensor,
    y: tl.tensor,
    merged_lse: tl.tensor,
    lines: tl.tensor,
    splits: tl.tensor,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    SPLITS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    line = (tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES))[:, None]
    split, channel = tl.arange(0, SPLITS)[None, :], tl.arange(0, PADDED_VALUE)[None, :]
    part, real = line * splits + split, (line < lines) & (split < splits)
    split_lse = tl.load(lse + part, mask=real, other=LOWEST)
    top = tl.max(split_lse, 1)[:, None]
    weights = tl.exp(split_lse - top)
    if merged_lse is not None:
        tl.store(merged_lse + line, top + tl.log(tl.sum(weights, 1))[:, None], mask=line < lines)
    at = parts + part[:, :, None] * VALUE + channel[:, None, :]
    values = tl.load(at, mask=real[:, :, None] & (channel < VALUE)[:, None, :], other=0.0)
    merged = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    store_as(y + line * VALUE + channel, merged, (line < lines) & (channel < VALUE))


@triton.jit(do_not_specialize=["lines"])
def _merge_with_sinks(
    y: tl.tensor,
    lse: tl.tensor,
    other: tl.tensor,
    other_lse: tl.tensor,
    sinks: tl.tensor,
    lines: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    line = (tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES))[:, None]
    channel = tl.arange(0, PADDED_VALUE)[None, :]
    at, mask = line * VALUE + channel, (line < lines) & (channel < VALUE)
    own, sink = tl.load(lse + line, mask=line < lines, other=0.0), tl.load(sinks + line % HEADS)
    theirs = tl.full(own.shape, LOWEST, tl.float32)
    if other is not None:
        theirs = tl.load(other_lse + line, mask=line < lines, other=0.0)
    top = tl.maximum(tl.maximum(own, theirs), sink)
    own, theirs = tl.exp(own - top), tl.exp(theirs - top)
    sums = tl.load(y + at, mask=mask, other=0.0).to(tl.float32) * own
    if other is not None:
        sums += tl.load(other + at, mask=mask, other=0.0).to(tl.float32) * theirs
    store_as(y + at, sums / (own + theirs + tl.exp(sink - top)), mask)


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
    row, head = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, PADDED_HEADS)
    count = (tl.load(positions + row) + 1) // STRIDE
    if count <= TOP_K:
        return
    table += tl.load(slots + row) * table_row
    ranks += tl.program_id(0).to(tl.int64) * capacity
    queries = _load_channels(q + row * q_row + head * q_head, head < HEADS, 0, WIDTH, PADDED)
    weight = tl.load(weights + row * weights_row + head, mask=head < HEADS, other=0.0)
    for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
        seen = first + tl.arange(0, KEYS)
        page = tl.load(table + seen // PAGE, mask=seen < count, other=0).to(tl.int64)
        entries = cache + page * cache_page + seen % PAGE * cache_entry
        keys = as_type(_load_channels(entries, seen < count, 0, WIDTH, PADDED), q.dtype.element_ty)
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
