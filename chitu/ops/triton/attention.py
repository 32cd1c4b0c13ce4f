"""Paged attention in Triton.

One kernel serves prefill, decode and drafts, on heads or on MLA's latents. A program takes a few
tokens of one slot, times the query heads that share a KV head. At each step the host splits long
contexts between programs, so that all have about equal work, and a second kernel merges those.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.batch import AttentionPart
from chitu.ops.gpu.attention import AttentionArgs, Phase
from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import (
    ANY,
    FLOAT32_TILE,
    Tile,
    as_bytes_if_fp8,
    as_type,
    await_inputs,
    dot,
    load_channels,
    load_entries,
    store_as,
    tile_for,
    tile_side,
)
from chitu.ops.types import AttentionState

MAX_SPLITS, MIN_SPLIT_KEYS = 64, 128
LOWEST = tl.constexpr(-1e30)  # below any score, but finite, so that subtracting it gives no NaN
LN_2 = tl.constexpr(math.log(2))
FIELDS = tl.constexpr(6)  # of a line of `Schedule.tiles`


@dataclass
class Schedule:
    """What each program does, longest first. A graph's tables end in lines that have no rows."""

    gpu: Gpu
    tokens: int  # of a tile
    budget: int = 0  # programs of one head that would fill the GPU; 0 splits nothing
    stride: int = 1  # tokens that a key stands for
    reach: int = ANY  # the most keys that a token sees

    def __post_init__(self) -> None:
        self._tables: Tensor | None = None

    def refill(self, part: AttentionPart) -> None:
        tiles, merges = self._lines(part)
        if part.recorded:
            rows = len(part.rows)
            most = min(rows // self.tokens + (part.max_spans or rows), rows) + self.budget
            tiles, merges = _padded(tiles, most), _padded(merges, min(self.parts // 2, rows))
        both = self.gpu.upload(np.concatenate([tiles.ravel(), merges.ravel()], dtype=np.int32))
        reuses = part.recorded and self._tables is not None
        self._tables = tables = self._tables.copy_(both) if reuses else both  # type: ignore[union-attr]
        # First row, rows, its span's last row, which split, of how many, and its first part.
        self.tiles = tables[: tiles.size].view(tiles.shape)
        self.merges = tables[tiles.size :].view(merges.shape)  # a row, its splits, its first part

    @property
    def parts(self) -> int:
        """The most partial results, each for one token and one split."""
        return self.budget * self.tokens

    def _lines(self, part: AttentionPart) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        starts, rows = np.array([span[1:3] for span in part.spans], np.int64).reshape(-1, 2).T
        span, number = _expand(-(-rows // self.tokens))
        ends, offsets = rows.cumsum()[span], number * self.tokens
        firsts, counts = ends - rows[span] + offsets, np.minimum(rows[span] - offsets, self.tokens)
        keys = np.minimum((starts[span] + offsets + counts) // self.stride, self.reach)
        share = max(-(-keys.sum() // self.budget), MIN_SPLIT_KEYS) if self.budget else ANY
        splits = (keys // share).clip(1, MAX_SPLITS)
        sizes = np.where(splits > 1, splits * counts, 0)
        parts = sizes.cumsum() - sizes

        order = np.argsort(-keys / splits, kind="stable")
        rank, split = _expand(splits[order])
        tiles = np.stack([firsts, counts, ends - 1, splits, splits, parts], 1)[order[rank]]
        tiles[:, 3] = split
        tile, token = _expand(np.where(splits > 1, counts, 0))
        merges = [firsts[tile] + token, splits[tile], parts[tile] + token * splits[tile]]
        return tiles, np.stack(merges, 1)


def _expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every (i, j) with j < counts[i]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _padded(lines: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    return np.concatenate([lines, np.zeros((count - len(lines), lines.shape[1]), lines.dtype)])


def attend(
    gpu: Gpu, phase: Phase, args: AttentionArgs, y: Tensor, lse: Tensor | None = None
) -> None:
    """y may be some of the heads of a wider tensor."""
    q, heads, cache = args.q, args.heads, args.cache
    width, group, tile = len(heads.values), heads.queries // heads.cached, _tile(gpu, phase, args)
    tile_heads, top_k = min(group, tile.rows), 0 if args.chosen is None else args.chosen.shape[1]
    sets = heads.cached * triton.cdiv(group, tile_heads)
    channels = min(tile_side(width), tile.depth or ANY)  # of the values, for a program
    programs = sets * triton.cdiv(width, channels)
    budget = 0 if gpu.batch_invariant else tile.programs * gpu.processors // programs
    tokens, reach = (1, top_k) if top_k else (tile.rows // tile_heads, args.window or ANY)
    how = (tokens, budget, cache.stride, reach)
    schedule = args.part.plan(how, lambda: Schedule(gpu, *how))
    parts = gpu.empty((schedule.parts + 1, heads.queries, width), torch.float32)
    part_lse = gpu.empty(parts.shape[:2], torch.float32)

    # A key is read in two runs of channels, as a tile's sides are powers of two: 576 is 512 + 64.
    front = max(1 << heads.key.bit_length() - 1, 16)
    data, results = as_bytes_if_fp8(cache.data), (y, y.stride(0), lse, parts, part_lse)
    gpu.launch(
        _attend,
        (len(schedule.tiles) * sets, triton.cdiv(width, channels)),
        *(q, *q.stride()[:2], args.slots, args.positions, schedule.tiles),
        *(cache.table, cache.table.stride(0), data, *data.stride()[:3], *results),
        *(heads.queries, args.scale * math.log2(math.e), args.chosen, args.bias),
        BIASES=0 if args.bias is None else args.bias.shape[1],
        TOP_K=top_k,
        STRIDE=cache.stride,
        WINDOW=args.window or 0,
        CAP=args.soft_cap * math.log2(math.e),
        CAUSAL=args.causal,
        # Most of a prompt's keys are seen by all rows of a tile, and are spared the masks.
        # Wide values leave no registers for a second loop.
        TWO_LOOPS=phase == "prefill" and width <= 128 and not (args.window or gpu.batch_invariant),
        PAGE=data.shape[2],
        GROUP=group,
        TILE_HEADS=tile_heads,
        KEY=heads.key,
        FRONT=front,
        BACK=tile_side(heads.key - front) if heads.key > front else 0,
        VALUES_FROM=heads.values.start,
        VALUE=width,
        CHANNELS=channels,
        ROWS=tile.rows,
        KEYS=tile.columns,
        **tile.options,
    )
    block = min(tile_side(width), 128)
    grid = (len(schedule.merges), heads.queries, triton.cdiv(width, block))
    sizes = {"VALUE": width, "BLOCK": block, "SPLITS": MAX_SPLITS}
    gpu.launch(_merge_splits, grid, schedule.merges, *results, **sizes)


def merge_with_sinks(
    gpu: Gpu, own: AttentionState, other: AttentionState | None, sinks: Tensor
) -> None:
    rows, heads, width = own.y.shape
    lines, each = rows * heads, max(2048 // tile_side(width), 1)
    sizes = {"HEADS": heads, "VALUE": width, "PADDED_VALUE": tile_side(width), "LINES": each}
    arguments = (*own, *(other or (None, None)), sinks, lines)
    gpu.launch(_merge_with_sinks, (triton.cdiv(lines, each),), *arguments, **sizes)


def _tile(gpu: Gpu, phase: Phase, args: AttentionArgs) -> Tile:
    if args.q.dtype == torch.float32:
        return FLOAT32_TILE
    kind = "decode" if gpu.batch_invariant else phase  # a tile's shape orders its sums
    return tile_for(gpu, kind if len(args.values) <= 128 else f"{kind} wide")


@triton.jit(
    do_not_specialize=["table_row", "queries"],
    do_not_specialize_on_alignment=["slots", "positions", "table", "lse", "chosen"],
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
    y: tl.tensor,
    y_row: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    queries: tl.tensor,
    scale: tl.tensor,
    chosen: tl.tensor,
    bias: tl.tensor,
    BIASES: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    CAUSAL: tl.constexpr,
    TWO_LOOPS: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUES_FROM: tl.constexpr,
    VALUE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """An online softmax. `scale` and CAP are for scores in base 2, but `lse` is in base e."""
    await_inputs()
    TYPE: tl.constexpr = q.dtype.element_ty
    SETS: tl.constexpr = (GROUP + TILE_HEADS - 1) // TILE_HEADS  # of a KV head's query heads
    sets = queries // GROUP * SETS
    tile, own_set = tiles + FIELDS * (tl.program_id(0) // sets), tl.program_id(0) % sets
    first_row, tokens = tl.load(tile), tl.load(tile + 1)
    split, splits = tl.load(tile + 3), tl.load(tile + 4)
    if tokens == 0:
        return
    cached_head, line = own_set // SETS, tl.arange(0, ROWS)
    token, member = line // TILE_HEADS, own_set % SETS * TILE_HEADS + line % TILE_HEADS
    real = (token < tokens) & (member < GROUP)
    row, head = first_row.to(tl.int64) + token, cached_head * GROUP + member
    start = tl.load(positions + first_row)
    position = start + token
    table += tl.load(slots + first_row) * table_row
    cache += cached_head.to(tl.int64) * cache_head

    own = q + row * q_row + head * q_head
    q_front = load_channels(own, real, 0, KEY, FRONT)
    if BACK:
        q_back = load_channels(own, real, FRONT, KEY, BACK)

    oldest = tl.maximum(start + 1 - WINDOW, 0) if WINDOW else start * 0
    high = (start + tokens) // STRIDE
    if not CAUSAL:
        high = (tl.load(positions + tl.load(tile + 2)) + 1) // STRIDE
        if WINDOW:
            high = tl.minimum(high, start + tokens - 1 + WINDOW)
    if chosen is not None:  # then the tile has one token
        high = tl.minimum(high, TOP_K)
    # Blocks of keys start at multiples of KEYS, so a row meets the same ones in any tile.
    blocks = tl.cdiv(high, KEYS) - oldest // KEYS
    low = (oldest // KEYS + blocks * split // splits) * KEYS
    high = tl.minimum(high, (oldest // KEYS + blocks * (split + 1) // splits) * KEYS)
    middle = low
    if TWO_LOOPS:
        middle = tl.maximum(tl.minimum((start + 1) // STRIDE, high) // KEYS * KEYS, low)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    top, total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for MASKED in tl.static_range(1 - TWO_LOOPS, 2):
        for first in range(middle if MASKED else low, high if MASKED else middle, KEYS):
            seen = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
            held = (seen < high) | (not MASKED)
            if WINDOW:  # pages before it may be another request's by now
                held &= seen >= oldest
            number = seen
            if chosen is not None:
                number = tl.load(chosen + first_row.to(tl.int64) * TOP_K + seen, mask=held, other=0)
            number = number.to(tl.uint32)
            page = tl.load(table + number // PAGE, mask=held, other=0).to(tl.int64)
            entries = cache + page * cache_page + number % PAGE * cache_entry.to(tl.int64)
            keys = as_type(load_channels(entries, held, 0, KEY, FRONT), TYPE)
            scores = dot(q_front, tl.trans(keys), tl.zeros((ROWS, KEYS), tl.float32))
            if BACK:
                rest = as_type(load_channels(entries, held, FRONT, KEY, BACK), TYPE)
                scores = dot(q_back, tl.trans(rest), scores)
            if bias is not None:
                column = BIASES // 2 + seen[None, :] - position[:, None]
                biases = bias + head[:, None] * BIASES + column
                added = tl.load(biases, mask=real[:, None] & held[None, :], other=0.0)
                scores += added / (scale * LN_2)
            if CAP > 0:
                scores = 2 * tl.sigmoid(scores * (scale * (2 / CAP))) - 1  # which is tanh
            factor = CAP if CAP > 0 else scale
            if MASKED:
                if CAUSAL:
                    visible = seen[None, :] < tl.minimum((position + 1) // STRIDE, high)[:, None]
                elif WINDOW:
                    visible = seen[None, :] < tl.minimum(position + WINDOW, high)[:, None]
                else:
                    visible = seen[None, :] < high
                if WINDOW:
                    visible &= seen[None, :] > position[:, None] - WINDOW
                scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * factor)
            weights, decay = tl.exp2(scores * factor - new_top[:, None]), tl.exp2(top - new_top)
            if (
                VALUES_FROM == 0 and VALUE == FRONT and CHANNELS == FRONT
            ):  # a latent is its own value
                values = keys
            else:
                at = entries[:, None] + VALUES_FROM + channel
                values = load_entries(
                    at, held[:, None] & ((channel < VALUE) | (VALUE % CHANNELS == 0))
                )
            sums = dot(as_type(weights, TYPE), as_type(values, TYPE), sums * decay[:, None])
            top, total = new_top, total * decay + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # a row with no key in this split: its lse is LOWEST
    sums, logarithm = sums / total[:, None], top * LN_2 + tl.log(total)
    mask = real[:, None] & (channel < VALUE)
    if splits == 1:
        store_as(y + (row * y_row + head * VALUE)[:, None] + channel, sums, mask)
        if lse is not None:
            tl.store(lse + row * queries + head, logarithm, mask=real)
    else:
        part = (tl.load(tile + 5) + token * splits + split) * queries + head
        tl.store(parts + part[:, None] * VALUE + channel, sums, mask=mask)
        tl.store(part_lse + part, logarithm, mask=real)


@triton.jit(do_not_specialize_on_alignment=["merges", "lse"])
def _merge_splits(
    merges: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    part_lse: tl.tensor,
    VALUE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    await_inputs()
    merge, head, queries = merges + 3 * tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, splits, first_part = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    if splits == 0:
        return
    split, channel = tl.arange(0, SPLITS), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    part, real = (first_part + split) * queries + head, split < splits
    split_lse = tl.load(part_lse + part, mask=real, other=LOWEST)
    at = parts + part[:, None] * VALUE + channel[None, :]
    values = tl.load(at, mask=real[:, None] & (channel < VALUE)[None, :], other=0.0)
    top = tl.max(split_lse, 0)
    weights = tl.exp(split_lse - top)
    total = tl.sum(weights, 0)
    if lse is not None:
        tl.store(lse + row * queries + head, top + tl.log(total))
    merged = tl.sum(values * weights[:, None], 0) / total
    store_as(y + row * y_row + head * VALUE + channel, merged, channel < VALUE)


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
    await_inputs()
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
