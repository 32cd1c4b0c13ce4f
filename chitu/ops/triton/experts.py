"""Sorts a step's slots by expert for the grouped product, and adds up each row's results.

No shape depends on the routing, and nothing is atomic, so a step can be captured and repeats
exactly. The sorted slots are *contiguous*, one expert's after another's; or *masked*, where each
expert has room for every row and a count says how much of it is used.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.numbers import put


def sort_slots(
    card: Gpu, ids: Tensor, held: range, experts: int, height: int
) -> tuple[Tensor, Tensor]:
    """The tiles and the order of a Grouping. `experts` counts those held, and a shared one."""
    rows, slots = len(ids), ids.numel()
    # Masked spares a pass over the slots, and is taken where it makes no more tiles.
    masked = rows <= height and slots >= experts
    count = experts if masked else min(slots, slots // height + experts)
    tiles = card.empty((count, 3), torch.int32)
    order = card.empty((experts * rows if masked else slots,), torch.int32)
    arguments = (ids, tiles, order, held.start, rows, count)
    sizes = {"HEIGHT": height, "MASKED": masked, **_counts(ids, held, experts)}
    card.launch(_sort_slots, (experts,), *arguments, **sizes, BLOCK=1024)
    return tiles, order


def combine(
    card: Gpu, results: Tensor, ids: Tensor, weights: Tensor, held: range, experts: int, y: Tensor
) -> None:
    """`results` has a row for each slot."""
    rows, width = y.shape
    block = min(triton.next_power_of_2(width), 1024)
    grid = (triton.cdiv(rows, 1024 // block), triton.cdiv(width, block))
    arguments = (results, ids, weights, weights.stride(0), y, held.start, rows)
    sizes = {"WIDTH": width, "BLOCK": block, "ROWS": 1024 // block}
    card.launch(_combine, grid, *arguments, **sizes, **_counts(ids, held, experts))


def _counts(ids: Tensor, held: range, experts: int) -> dict[str, int]:
    assert ids.is_contiguous()
    return {"SLOTS": ids.shape[1], "HELD": len(held), "SHARED": experts > len(held)}


@triton.jit
def _expert_of(
    ids: tl.tensor,
    slot: tl.tensor,
    first_held: tl.tensor,
    rows: tl.tensor,
    SLOTS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """Among those here, or -1. A shared expert runs wherever the row's first one does."""
    shared = (slot % SLOTS == SLOTS - 1) & SHARED
    deciding = tl.where(shared, slot - (SLOTS - 1), slot)
    expert = tl.load(ids + deciding, mask=slot < rows * SLOTS, other=-1) - first_held
    return tl.where((expert >= 0) & (expert < HELD), tl.where(shared, HELD, expert), -1)


@triton.jit(do_not_specialize=["first_held", "rows", "count"])
def _sort_slots(
    ids: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    first_held: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    MASKED: tl.constexpr,
    SLOTS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lists one expert's slots, and fills in its tiles."""
    own, lane = tl.program_id(0), tl.arange(0, BLOCK)
    start = own * rows if MASKED else own * 0
    if not MASKED:
        for first in range(0, rows * SLOTS, BLOCK):
            expert = _expert_of(ids, first + lane, first_held, rows, SLOTS, HELD, SHARED)
            start += tl.sum(((expert >= 0) & (expert < own)).to(tl.int32))
    end = start
    for first in range(0, rows * SLOTS, BLOCK):
        mine = _expert_of(ids, first + lane, first_held, rows, SLOTS, HELD, SHARED) == own
        tl.store(order + end + tl.cumsum(mine.to(tl.int32)) - 1, first + lane, mask=mine)
        end += tl.sum(mine.to(tl.int32))

    if MASKED:
        first_tile, last_tile = own, own + 1
    else:  # earlier experts can't need more tiles than either of these, so no totals are shared
        first_tile = tl.minimum(start, start // HEIGHT + own)
        last_tile = tl.minimum(end, end // HEIGHT + own + 1)
        last_tile = tl.where(own == tl.num_programs(0) - 1, count, last_tile)
    for first in range(first_tile, last_tile, BLOCK):
        tile = first + lane
        place = start + (tile - first_tile) * HEIGHT
        tl.store(tiles + 3 * tile, own, mask=tile < last_tile)
        tl.store(tiles + 3 * tile + 1, place, mask=tile < last_tile)
        tl.store(tiles + 3 * tile + 2, end - place, mask=tile < last_tile)


@triton.jit(do_not_specialize=["first_held", "rows"])
def _combine(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    weights_row: tl.tensor,
    y: tl.tensor,
    first_held: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for turn in tl.static_range(SLOTS):
        slot = row * SLOTS + turn
        here = _expert_of(ids, slot, first_held, rows, SLOTS, HELD, SHARED) >= 0
        weight = tl.load(weights + row * weights_row + turn, mask=here, other=0.0)
        result = tl.load(results + slot * WIDTH + channel, mask=here & (channel < WIDTH), other=0.0)
        total += weight * result.to(tl.float32)
    put(y + row * WIDTH + channel, total, (row < rows) & (channel < WIDTH))
