"""Mixture of experts in Triton: routing, sorting by expert, and the weighted sum.

A pair is a row and one of its experts. No shape or order of sums depends on the routing, so
a step can be captured and repeats exactly. The sorted pairs are *contiguous*, one expert's after
another's; or *masked*, where each expert has room for every row and a count says how much is used.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import await_inputs, softplus, store_as
from chitu.ops.types import Routing

EXCLUDED = tl.constexpr(float("-inf"))  # the rank of an expert that may not be chosen


def route(
    gpu: Gpu,
    logits: Tensor,
    bias: Tensor | None,
    routing: Routing,
    wanted: Tensor | None,
    fixed: tuple[Tensor, Tensor] | None,
    scales: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    shape, padded = (rows, routing.chosen + routing.shared), triton.next_power_of_2(experts)
    ids, weights = gpu.empty(shape, torch.int32), gpu.empty(shape, torch.float32)
    each = max(512 // padded, 1)
    gpu.launch(
        _route,
        (triton.cdiv(rows, each),),
        *(logits, logits.stride(0), bias, wanted, *(fixed or (None, None)), scales),
        *(ids, weights, float(routing.scale), rows),
        EXPERTS=experts,
        PADDED=padded,
        ROWS=each,
        TOP_K=routing.chosen,
        CHOICES=shape[1],
        PADDED_CHOICES=triton.next_power_of_2(shape[1]),
        SCORING=routing.scoring,
        NORMALIZE=routing.normalize,
        GROUPS=routing.groups,
        KEPT_GROUPS=routing.kept_groups,
        BALANCED=routing.balanced,
        num_warps=2,
    )
    return ids, weights


def sort_by_expert(
    gpu: Gpu, ids: Tensor, held: range, experts: int, height: int
) -> tuple[Tensor, Tensor]:
    """`tiles` and `order` of SortedPairs. `experts` counts those held, and a shared one."""
    rows, pairs = len(ids), ids.numel()
    # Masked spares a pass over the pairs, and is taken where it makes no more tiles.
    masked = rows <= height and pairs >= experts
    count = experts if masked else min(pairs, pairs // height + experts)
    tiles = gpu.empty((count, 3), torch.int32)
    order = gpu.empty((experts * rows if masked else pairs,), torch.int32)
    arguments = (ids, tiles, order, held.start, rows, count)
    sizes = {"HEIGHT": height, "MASKED": masked, **_counts(ids, held, experts)}
    gpu.launch(_sort_pairs, (experts,), *arguments, **sizes, BLOCK=1024)
    return tiles, order


def sum_pairs(
    gpu: Gpu,
    results: Tensor,
    ids: Tensor,
    weights: Tensor,
    held: range,
    experts: int,
    y: Tensor,
    places: Tensor | None = None,
) -> None:
    """`results` has a row for each pair: at its own number, or else at `places` of that."""
    rows, width = y.shape
    block = min(triton.next_power_of_2(width), 1024)
    grid = (triton.cdiv(rows, 1024 // block), triton.cdiv(width, block))
    arguments = (results, places, ids, weights, weights.stride(0), y, held.start, rows)
    sizes = {"WIDTH": width, "BLOCK": block, "ROWS": 1024 // block}
    gpu.launch(_combine, grid, *arguments, **sizes, **_counts(ids, held, experts))


def _counts(ids: Tensor, held: range, experts: int) -> dict[str, int]:
    assert ids.is_contiguous()
    return {"PAIRS": ids.shape[1], "HELD": len(held), "SHARED": experts > len(held)}


@triton.jit
def _keep_groups(
    ranks: tl.tensor,
    expert: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """Rules out all but the best groups, each of which counts as its two best experts."""
    group, totals = expert // SIZE, tl.full(ranks.shape, EXCLUDED, tl.float32)  # by expert
    for number in range(GROUPS):
        own = tl.where(group == number, ranks, EXCLUDED)
        others = tl.where(expert == tl.argmax(own, 1)[:, None], EXCLUDED, own)
        totals = tl.where(group == number, (tl.max(own, 1) + tl.max(others, 1))[:, None], totals)
    for _ in range(KEPT):
        totals = tl.where(group == tl.argmax(totals, 1)[:, None] // SIZE, EXCLUDED, totals)
    return tl.where(totals == EXCLUDED, ranks, EXCLUDED)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["wanted"])
def _route(
    logits: tl.tensor,
    logits_row: tl.tensor,
    bias: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    fixed: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    PADDED_CHOICES: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    BALANCED: tl.constexpr,
) -> None:
    await_inputs()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert, choice = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_CHOICES)[None, :]
    source = tl.minimum(row, rows - 1)
    x = tl.load(logits + source * logits_row + expert, mask=expert < EXPERTS, other=EXCLUDED)
    x = x.to(tl.float32)
    if SCORING == "sigmoid":
        scores = tl.sigmoid(x)
    elif SCORING == "sqrtsoftplus":
        scores = tl.sqrt(softplus(x))
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + expert, mask=expert < EXPERTS, other=0.0)
    # Even a row of NaN must get experts that exist, and none twice.
    ranks = tl.where(expert < EXPERTS, tl.where(ranks == ranks, ranks, 0.0), EXCLUDED)
    if KEPT_GROUPS < GROUPS:
        ranks = _keep_groups(ranks, expert, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS)

    chosen = tl.full((ROWS, PADDED_CHOICES), EXPERTS, tl.int32)  # which is the shared one
    shares = tl.zeros((ROWS, PADDED_CHOICES), tl.float32)
    for turn in range(TOP_K):
        if BALANCED:
            best = (row * TOP_K + turn) % EXPERTS
        elif fixed is not None:
            best = tl.load(fixed + tl.load(tokens + source) * TOP_K + turn).to(tl.int32)
        else:
            best = tl.argmax(ranks, 1)[:, None]
        score = tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None]
        chosen, shares = (
            tl.where(choice == turn, best, chosen),
            tl.where(choice == turn, score, shares),
        )
        ranks = tl.where(expert == best, EXCLUDED, ranks)
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    if scales is not None:
        shares *= tl.load(scales + chosen, mask=chosen < EXPERTS, other=1.0)
    if wanted is not None:
        chosen = tl.where(tl.load(wanted + source) != 0, chosen, -1)
    mask = (row < rows) & (choice < CHOICES)
    tl.store(ids + row * CHOICES + choice, chosen, mask=mask)
    tl.store(
        weights + row * CHOICES + choice, tl.where(choice < TOP_K, shares * scale, 1.0), mask=mask
    )


@triton.jit
def _expert_of(
    ids: tl.tensor,
    pair: tl.tensor,
    first_held: tl.tensor,
    rows: tl.tensor,
    PAIRS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
) -> tl.tensor:
    """Among those here, or -1. A shared expert runs wherever the row's first one does."""
    shared = (pair % PAIRS == PAIRS - 1) & SHARED
    deciding = tl.where(shared, pair - (PAIRS - 1), pair)
    expert = tl.load(ids + deciding, mask=pair < rows * PAIRS, other=-1) - first_held
    return tl.where((expert >= 0) & (expert < HELD), tl.where(shared, HELD, expert), -1)


@triton.jit(do_not_specialize=["first_held", "rows", "count"])
def _sort_pairs(
    ids: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    first_held: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    HEIGHT: tl.constexpr,
    MASKED: tl.constexpr,
    PAIRS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program lists one expert's pairs, and fills in its tiles."""
    await_inputs()
    own, lane = tl.program_id(0), tl.arange(0, BLOCK)
    start = own * rows if MASKED else own * 0
    if not MASKED:
        for first in range(0, rows * PAIRS, BLOCK):
            expert = _expert_of(ids, first + lane, first_held, rows, PAIRS, HELD, SHARED)
            start += tl.sum(((expert >= 0) & (expert < own)).to(tl.int32))
    end = start
    for first in range(0, rows * PAIRS, BLOCK):
        mine = _expert_of(ids, first + lane, first_held, rows, PAIRS, HELD, SHARED) == own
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
    places: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    weights_row: tl.tensor,
    y: tl.tensor,
    first_held: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    HELD: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    await_inputs()
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for turn in tl.static_range(PAIRS):
        pair = row * PAIRS + turn
        here = _expert_of(ids, pair, first_held, rows, PAIRS, HELD, SHARED) >= 0
        weight = tl.load(weights + row * weights_row + turn, mask=here, other=0.0)
        place = pair if places is None else tl.load(places + pair, mask=here, other=0)
        result = tl.load(
            results + place * WIDTH + channel, mask=here & (channel < WIDTH), other=0.0
        )
        total += weight * result.to(tl.float32)
    store_as(y + row * WIDTH + channel, total, (row < rows) & (channel < WIDTH))
