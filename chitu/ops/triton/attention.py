"""Paged attention: one kernel for prompts, drafts and single tokens, on heads or on latents.

A program has a few tokens of one slot, times the query heads that share a cached head. With too
few programs to fill the card, several share a context, and their results are merged.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.batch import Part
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.lookup import AttentionArgs
from chitu.ops.interface import Attended
from chitu.ops.triton.numbers import as_type, dot, from_fp8, put
from chitu.ops.triton.pointwise import as_bytes_if_fp8
from chitu.ops.triton.tiles import EXACT, Tile, tile_for

MOST_SPLITS = 32
FAR = tl.constexpr(-1e30)  # below any score, but finite, so that subtracting it gives no NaN
LN_2 = tl.constexpr(math.log(2))


class Tiling:
    """Which rows each program takes. A recording has a tile for every row, and some stay empty."""

    def __init__(self, card: Gpu, tokens: int) -> None:
        self._card, self._tokens = card, tokens
        self.tiles: Tensor | None = None  # int32 [tiles, its first row and its rows]

    def refill(self, part: Part) -> None:
        tiles, row = [], 0
        for run in part.runs:
            firsts = range(0, run.rows, self._tokens)
            tiles += [(row + first, min(run.rows - first, self._tokens)) for first in firsts]
            row += run.rows
        tiles.reverse()  # late tokens take longest, so they start first
        spare = [(0, 0)] * (len(part.rows) - len(tiles) if part.recorded else 0)
        table = self._card.upload(np.array(tiles + spare, np.int32))
        self.tiles = self.tiles.copy_(table) if part.recorded and self.tiles is not None else table


def attend(card: Gpu, job: str, lookup: AttentionArgs, into: Attended | None = None) -> Tensor:
    """`job` is decoding or reading."""
    q, heads, table = lookup.q, lookup.heads, lookup.cache.table
    rows, width, group = len(q), len(heads.values), heads.queries // heads.cached
    tile = _tile(card, job, lookup)
    together = min(group, tile.rows)  # heads
    tokens = tile.rows // together if lookup.chosen is None else 1
    tiles = lookup.part.plan(("tiles", tokens), lambda: Tiling(card, tokens)).tiles
    assert tiles is not None
    grid = (len(tiles), heads.cached * triton.cdiv(group, together))
    splits = min(max(2 * card.processors // math.prod(grid), 1), MOST_SPLITS)

    # A key is read in two runs of channels, as a tile's sides are powers of two: 576 is 512 + 64.
    front = max(1 << heads.key.bit_length() - 1, 16)
    back = side(heads.key - front) if heads.key > front else 0
    y, whole_masses = into or (card.empty((rows, heads.queries, width), q.dtype), None)
    parts, masses = y, whole_masses
    if splits > 1:
        parts = card.empty((rows, heads.queries, splits, width), torch.float32)
        masses = card.empty((rows, heads.queries, splits), torch.float32)
    data = as_bytes_if_fp8(lookup.cache.data)
    card.launch(
        _attend,
        (*grid, splits),
        *(q, *q.stride()[:2], lookup.slots, lookup.positions, tiles, table, table.stride(0)),
        *(data, *data.stride()[:3], parts, masses, lookup.scale * math.log2(math.e)),
        lookup.chosen,
        MOST=0 if lookup.chosen is None else lookup.chosen.shape[1],
        STRIDE=lookup.cache.stride,
        WINDOW=lookup.window or 0,
        PAGE=data.shape[2],
        QUERIES=heads.queries,
        GROUP=group,
        TOGETHER=together,
        KEY=heads.key,
        FRONT=front,
        BACK=back,
        VALUES_FROM=heads.values.start,
        VALUE=width,
        PADDED_VALUE=side(width),
        ROWS=tile.rows,
        KEYS=tile.columns,
        **tile.options,
    )
    if splits > 1:
        lines, each = rows * heads.queries, max(256 // side(width), 1)
        sizes = {"VALUE": width, "PADDED_VALUE": side(width), "SPLITS": MOST_SPLITS, "LINES": each}
        arguments = (parts, masses, y, whole_masses, lines, splits)
        card.launch(_merge, (triton.cdiv(lines, each),), *arguments, **sizes)
    return y


def merge_with_sinks(card: Gpu, own: Attended, other: Attended | None, sinks: Tensor) -> None:
    rows, heads, width = own.y.shape
    lines, each = rows * heads, max(2048 // side(width), 1)
    sizes = {"HEADS": heads, "VALUE": width, "PADDED_VALUE": side(width), "LINES": each}
    arguments = (*own, *(other or (None, None)), sinks, lines)
    card.launch(_merge_with_sinks, (triton.cdiv(lines, each),), *arguments, **sizes)


def _tile(card: Gpu, job: str, lookup: AttentionArgs) -> Tile:
    if lookup.q.dtype == torch.float32:
        return EXACT
    return tile_for(card, job if len(lookup.values) <= 128 else f"{job} wide")


def side(size: int) -> int:
    return max(int(triton.next_power_of_2(size)), 16)


@triton.jit
def read_channels(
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
    masses: tl.tensor,
    scale: tl.tensor,
    chosen: tl.tensor,
    MOST: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    GROUP: tl.constexpr,
    TOGETHER: tl.constexpr,
    KEY: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUES_FROM: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Scores are in base 2. A mass is the natural logarithm of its sum of weights."""
    TYPE: tl.constexpr = q.dtype.element_ty
    first_row, tokens = (
        tl.load(tiles + 2 * tl.program_id(0)),
        tl.load(tiles + 2 * tl.program_id(0) + 1),
    )
    if tokens == 0:
        return
    sets: tl.constexpr = (GROUP + TOGETHER - 1) // TOGETHER
    cached_head, line = tl.program_id(1) // sets, tl.arange(0, ROWS)
    token, member = line // TOGETHER, tl.program_id(1) % sets * TOGETHER + line % TOGETHER
    real = (token < tokens) & (member < GROUP)
    row, head = first_row.to(tl.int64) + token, cached_head * GROUP + member
    start = tl.load(positions + first_row)
    position = start + token
    table += tl.load(slots + first_row) * table_row
    cache += cached_head.to(tl.int64) * cache_head

    queries = q + row * q_row + head * q_head
    q_front = read_channels(queries, real, 0, KEY, FRONT)
    if BACK:
        q_back = read_channels(queries, real, FRONT, KEY, BACK)

    low = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else start * 0
    high = (start + tokens) // STRIDE
    if chosen is not None:  # then the tile has one token
        high = tl.minimum(high, MOST)
    share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
    low += tl.program_id(2) * share
    high = tl.minimum(high, low + share)
    top, mass = tl.full((ROWS,), FAR, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, PADDED_VALUE), tl.float32)
    for first in range(low, high, KEYS):
        seen = first + tl.arange(0, KEYS)
        number = seen
        if chosen is not None:
            number = tl.load(
                chosen + first_row.to(tl.int64) * MOST + seen, mask=seen < high, other=0
            )
        page = tl.load(table + number // PAGE, mask=seen < high, other=0).to(tl.int64)
        entries = cache + page * cache_page + number % PAGE * cache_entry
        keys = as_type(read_channels(entries, seen < high, 0, KEY, FRONT), TYPE)
        scores = dot(q_front, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32))
        if BACK:
            rest = as_type(read_channels(entries, seen < high, FRONT, KEY, BACK), TYPE)
            scores = dot(q_back, tl.trans(rest), scores)
        visible = seen[None, :] < tl.minimum((position + 1) // STRIDE, high)[:, None]
        if WINDOW:
            visible &= seen[None, :] > position[:, None] - WINDOW
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        if VALUES_FROM == 0 and VALUE == FRONT:  # a latent is its own value
            values = keys
        else:
            end: tl.constexpr = VALUES_FROM + VALUE
            values = as_type(
                read_channels(entries, seen < high, VALUES_FROM, end, PADDED_VALUE), TYPE
            )
        sums = dot(as_type(weights, TYPE), values, sums * decay[:, None])
        top, mass = new_top, mass * decay + tl.sum(weights, 1)

    mass = tl.where(mass == 0, 1.0, mass)  # this split had nothing for it, and its top is FAR
    part = (row * QUERIES + head) * tl.num_programs(2) + tl.program_id(2)
    channel = tl.arange(0, PADDED_VALUE)[None, :]
    at = parts + part[:, None] * VALUE + channel
    put(at, sums / mass[:, None], real[:, None] & (channel < VALUE))
    if masses is not None:
        tl.store(masses + part, top * LN_2 + tl.log(mass), mask=real)


@triton.jit(do_not_specialize=["lines", "splits"])
def _merge(
    parts: tl.tensor,
    masses: tl.tensor,
    y: tl.tensor,
    whole_masses: tl.tensor,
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
    mass = tl.load(masses + part, mask=real, other=FAR)
    top = tl.max(mass, 1)[:, None]
    weights = tl.exp(mass - top)
    if whole_masses is not None:
        tl.store(whole_masses + line, top + tl.log(tl.sum(weights, 1))[:, None], mask=line < lines)
    at = parts + part[:, :, None] * VALUE + channel[:, None, :]
    values = tl.load(at, mask=real[:, :, None] & (channel < VALUE)[:, None, :], other=0.0)
    merged = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    put(y + line * VALUE + channel, merged, (line < lines) & (channel < VALUE))


@triton.jit(do_not_specialize=["lines"])
def _merge_with_sinks(
    y: tl.tensor,
    masses: tl.tensor,
    other: tl.tensor,
    other_masses: tl.tensor,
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
    own, sink = tl.load(masses + line, mask=line < lines, other=0.0), tl.load(sinks + line % HEADS)
    theirs = tl.full(own.shape, FAR, tl.float32)
    if other is not None:
        theirs = tl.load(other_masses + line, mask=line < lines, other=0.0)
    top = tl.maximum(tl.maximum(own, theirs), sink)
    own, theirs = tl.exp(own - top), tl.exp(theirs - top)
    sums = tl.load(y + at, mask=mask, other=0.0).to(tl.float32) * own
    if other is not None:
        sums += tl.load(other + at, mask=mask, other=0.0).to(tl.float32) * theirs
    put(y + at, sums / (own + theirs + tl.exp(sink - top)), mask)
