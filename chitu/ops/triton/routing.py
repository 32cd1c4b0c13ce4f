"""Chooses each row's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.interface import Routing
from chitu.ops.triton.numbers import softplus

OUT = tl.constexpr(float("-inf"))  # of the running


def route(
    card: Gpu,
    logits: Tensor,
    bias: Tensor | None,
    routing: Routing,
    wanted: Tensor | None,
    fixed: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    shape, padded = (rows, routing.chosen + routing.shared), triton.next_power_of_2(experts)
    ids, weights = card.empty(shape, torch.int32), card.empty(shape, torch.float32)
    each = max(512 // padded, 1)
    card.launch(
        _route,
        (triton.cdiv(rows, each),),
        *(logits, logits.stride(0), bias, wanted, *(fixed or (None, None))),
        *(ids, weights, float(routing.scale), rows),
        EXPERTS=experts,
        PADDED=padded,
        ROWS=each,
        CHOSEN=routing.chosen,
        SLOTS=shape[1],
        PADDED_SLOTS=triton.next_power_of_2(shape[1]),
        SCORING=routing.scoring,
        NORMALIZE=routing.normalize,
        GROUPS=routing.groups,
        KEPT_GROUPS=routing.kept_groups,
        BALANCED=routing.balanced,
        num_warps=2,
    )
    return ids, weights


@triton.jit
def _keep_groups(
    ranks: tl.tensor,
    expert: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
) -> tl.tensor:
    """Rules out all but the best groups, each of which counts as its two best experts."""
    group, totals = expert // SIZE, tl.full(ranks.shape, OUT, tl.float32)  # by expert
    for number in range(GROUPS):
        own = tl.where(group == number, ranks, OUT)
        others = tl.where(expert == tl.argmax(own, 1)[:, None], OUT, own)
        totals = tl.where(group == number, (tl.max(own, 1) + tl.max(others, 1))[:, None], totals)
    for _ in range(KEPT):
        totals = tl.where(group == tl.argmax(totals, 1)[:, None] // SIZE, OUT, totals)
    return tl.where(totals == OUT, ranks, OUT)


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor,
    logits_row: tl.tensor,
    bias: tl.tensor,
    wanted: tl.tensor,
    tokens: tl.tensor,
    fixed: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SLOTS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    BALANCED: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert, slot = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_SLOTS)[None, :]
    source = tl.minimum(row, rows - 1)
    x = tl.load(logits + source * logits_row + expert, mask=expert < EXPERTS, other=OUT)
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
    ranks = tl.where(expert < EXPERTS, tl.where(ranks == ranks, ranks, 0.0), OUT)
    if KEPT_GROUPS < GROUPS:
        ranks = _keep_groups(ranks, expert, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS)

    chosen = tl.full((ROWS, PADDED_SLOTS), EXPERTS, tl.int32)  # which is the shared one
    shares = tl.zeros((ROWS, PADDED_SLOTS), tl.float32)
    for turn in range(CHOSEN):
        if BALANCED:
            best = (row * CHOSEN + turn) % EXPERTS
        elif fixed is not None:
            best = tl.load(fixed + tl.load(tokens + source) * CHOSEN + turn).to(tl.int32)
        else:
            best = tl.argmax(ranks, 1)[:, None]
        score = tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None]
        chosen, shares = tl.where(slot == turn, best, chosen), tl.where(slot == turn, score, shares)
        ranks = tl.where(expert == best, OUT, ranks)
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    if wanted is not None:
        chosen = tl.where(tl.load(wanted + source) != 0, chosen, -1)
    mask = (row < rows) & (slot < SLOTS)
    tl.store(ids + row * SLOTS + slot, chosen, mask=mask)
    tl.store(weights + row * SLOTS + slot, tl.where(slot < CHOSEN, shares * scale, 1.0), mask=mask)
