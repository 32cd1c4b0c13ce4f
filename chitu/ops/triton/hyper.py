"""Hyper-connections: a residual of several streams, which each row mixes in its own way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.numbers import put


def connect(
    card: Gpu,
    logits: Tensor,
    scales: Tensor,
    offsets: Tensor,
    streams: int,
    eps: float,
    rounds: int,
) -> Tensor:
    rows, lines = len(logits), 1 + streams if logits.shape[1] > streams else 1
    y = card.empty((rows, lines, streams + 1), torch.float32)
    card.launch(
        _connect,
        (triton.cdiv(rows, 8),),
        *(logits, logits.stride(0), scales, offsets, eps, y, rows),
        N=streams,
        PADDED=triton.next_power_of_2(streams),
        LINES=lines,
        ROUNDS=rounds,
        ROWS=8,
    )
    return y


def mix(card: Gpu, streams: Tensor, weights: Tensor, update: Tensor | None, y: Tensor) -> None:
    rows, lines, width = y.shape
    card.launch(
        _mix,
        (rows, triton.cdiv(width, 512)),
        *(streams, *streams.stride()[:2], weights, *weights.stride()[:2]),
        *(update, 0 if update is None else update.stride(0), y),
        N=streams.shape[1],
        LINES=lines,
        PADDED=triton.next_power_of_2(lines),
        WIDTH=width,
        BLOCK=512,
    )


@triton.jit
def _logits(
    logits: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    PART: tl.constexpr,
) -> tl.tensor:
    own = tl.load(logits + index, mask=mask, other=0.0).to(tl.float32)
    return own * tl.load(scales + PART) + tl.load(offsets + index, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["rows"])
def _connect(
    logits: tl.tensor,
    logits_row: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    eps: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    N: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
    ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    source, target = tl.arange(0, PADDED)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    logits, y = logits + tl.minimum(row, rows - 1) * logits_row, y + row * LINES * (N + 1)
    into = tl.sigmoid(_logits(logits, scales, offsets, source, source < N, 0)) + eps
    tl.store(y + source, into, mask=(row < rows) & (source < N))
    tl.store(y + N, 0.0, mask=row < rows)
    if LINES > 1:
        out = 2 * tl.sigmoid(_logits(logits, scales, offsets, N + target, target < N, 1))
        tl.store(y + (1 + target) * (N + 1) + N, out, mask=(row < rows) & (target < N))
        real = (source < N) & (target < N)
        shares = _logits(logits, scales, offsets, (2 + source) * N + target, real, 2)
        shares = tl.where(target < N, shares, float("-inf"))
        shares = tl.exp(shares - tl.max(shares, 2, keep_dims=True))
        shares = tl.where(real, shares / tl.sum(shares, 2, keep_dims=True) + eps, 0.0)
        shares /= tl.sum(shares, 1, keep_dims=True) + eps
        for _ in range(ROUNDS - 1):
            shares /= tl.sum(shares, 2, keep_dims=True) + eps
            shares /= tl.sum(shares, 1, keep_dims=True) + eps
        tl.store(y + (1 + target) * (N + 1) + source, shares, mask=(row < rows) & real)


@triton.jit
def _mix(
    streams: tl.tensor,
    streams_row: tl.tensor,
    streams_head: tl.tensor,
    weights: tl.tensor,
    weights_row: tl.tensor,
    weights_line: tl.tensor,
    update: tl.tensor,
    update_row: tl.tensor,
    y: tl.tensor,
    N: tl.constexpr,
    LINES: tl.constexpr,
    PADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, line = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    weights += row * weights_row + line * weights_line
    sums = tl.zeros((PADDED, BLOCK), tl.float32)
    for i in tl.static_range(N + (update is not None)):
        at = streams + row * streams_row + i * streams_head if i < N else update + row * update_row
        values = tl.load(at + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
        sums += tl.load(weights + i, mask=line < LINES, other=0.0) * values
    put(y + (row * LINES + line) * WIDTH + channel, sums, (line < LINES) & (channel < WIDTH))
