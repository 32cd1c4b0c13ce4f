"""Triton kernels that treat each row on its own, from norms to hyper-connections.

They read and write each activation once. A line is one head of a row, or a row that has no heads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import (
    FP8_MAX,
    activated,
    as_type,
    await_inputs,
    store_as,
    to_fp8,
)
from chitu.ops.types import Activation

BLOCK = 2048  # values for a program, unless one line has more


def norm(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor,
    eps: float,
    y: Tensor,
    update: Tensor | None,
    scale: float,
    bias: Tensor | None = None,
) -> None:
    """RMSNorm, or LayerNorm with a bias. First, in place, x += scale × update (without heads)."""
    x = x if x.dim() == 3 else x[:, None]
    grid, lines, sizes = line_grid(x)
    step = 0 if update is None else update.stride(0)
    arguments = (x, *x.stride()[:2], update, step, scale, weight, bias, eps, y, lines)
    gpu.launch(_norm, grid, *arguments, **sizes)


def rope(
    gpu: Gpu,
    x: Tensor,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    back: int,
    undo: bool,
) -> None:
    grid, lines, sizes = line_grid(x)
    arguments = (x, *x.stride()[:2], positions, table, lines)
    gpu.launch(_rope, grid, *arguments, INTERLEAVED=interleaved, BACK=back, UNDO=undo, **sizes)


def activate(gpu: Gpu, x: Tensor, activation: Activation, limit: float, y: Tensor) -> None:
    """act(x). If x is twice as wide as y, act(its first half) × its second."""
    gpu.launch(
        _activate,
        (triton.cdiv(y.numel(), BLOCK),),
        *(x, y, len(y)),
        ACTIVATION=activation,
        GATED=x.shape[1] > y.shape[1],
        LIMIT=None if math.isinf(limit) else limit,
        WIDTH=y.shape[1],
        BLOCK=BLOCK,
    )


def apply_gate(gpu: Gpu, x: Tensor, gates: Tensor, activation: Activation | None) -> None:
    x, gates = (each if each.dim() == 3 else each[:, None] for each in (x, gates))
    grid, lines, sizes = line_grid(x)
    arguments = (x, *x.stride()[:2], gates, *gates.stride()[:2], lines)
    gpu.launch(_apply_gate, grid, *arguments, ACTIVATION=activation, GATES=gates.shape[2], **sizes)


def scale_by_position(gpu: Gpu, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
    grid, lines, sizes = line_grid(x)
    arguments = (x, *x.stride()[:2], positions, beta, lines)
    gpu.launch(_scale_by_position, grid, *arguments, PERIOD=period, **sizes)


def hyper_connection(
    gpu: Gpu,
    logits: Tensor,
    scales: Tensor,
    offsets: Tensor,
    streams: int,
    eps: float,
    rounds: int,
) -> Tensor:
    rows, lines = len(logits), 1 + streams if logits.shape[1] > streams else 1
    y = gpu.empty((rows, lines, streams + 1), torch.float32)
    gpu.launch(
        _hyper_connection,
        (triton.cdiv(rows, 8),),
        *(logits, logits.stride(0), scales, offsets, eps, y, rows),
        N=streams,
        PADDED=triton.next_power_of_2(streams),
        LINES=lines,
        ROUNDS=rounds,
        ROWS=8,
    )
    return y


def mix(gpu: Gpu, streams: Tensor, weights: Tensor, update: Tensor | None, y: Tensor) -> None:
    rows, lines, width = y.shape
    gpu.launch(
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


def quantize_fp8(gpu: Gpu, x: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """FP8 activations, and the scales [runs, rows] of each `run` adjacent channels.

    As cuBLAS needs, both have spare rows up to a multiple of 4.
    """
    (rows, width), each = x.shape, BLOCK // run
    runs, padded = triton.cdiv(width, run), rows + -rows % 4
    codes, scales = (
        gpu.empty((padded, width), torch.uint8),
        gpu.empty((runs, padded), torch.float32),
    )
    arguments = (x, x.stride(0), codes, scales, padded, rows * runs)
    grid = (triton.cdiv(rows * runs, each),)
    gpu.launch(_quantize_fp8, grid, *arguments, WIDTH=width, RUN=run, LINES=each)
    return codes.view(torch.float8_e4m3fn), scales


def line_grid(x: Tensor) -> tuple[tuple[int], int, dict[str, int]]:
    rows, heads, width = x.shape
    padded = triton.next_power_of_2(width)
    lines = max(BLOCK // padded, 1)
    sizes = {"HEADS": heads, "WIDTH": width, "PADDED": padded, "LINES": lines}
    warps = 8 if padded > BLOCK else 4
    return (triton.cdiv(rows * heads, lines),), rows * heads, sizes | {"num_warps": warps}


@triton.jit
def own_lines(LINES: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES))[:, None]


@triton.jit(do_not_specialize=["lines"])
def _norm(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    update: tl.tensor,
    update_row: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    y: tl.tensor,
    lines: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    await_inputs()
    line, channel = own_lines(LINES), tl.arange(0, PADDED)[None, :]
    mask = (line < lines) & (channel < WIDTH)
    at = x + line // HEADS * x_row + line % HEADS * x_head + channel
    values = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + line * update_row + channel, mask=mask, other=0.0)
        total = as_type(values + scale * added.to(tl.float32), x.dtype.element_ty)
        tl.store(at, total, mask=mask)
        values = total.to(tl.float32)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + channel, mask=channel < WIDTH)
    if bias is not None:
        values += tl.load(bias + channel, mask=channel < WIDTH)
    store_as(y + line * WIDTH + channel, values, mask)


@triton.jit(do_not_specialize=["lines"], do_not_specialize_on_alignment=["positions"])
def _rope(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    lines: tl.tensor,
    INTERLEAVED: tl.constexpr,
    BACK: tl.constexpr,
    UNDO: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    await_inputs()
    line, pair = own_lines(LINES), tl.arange(0, PADDED // 2)[None, :]
    mask = (line < lines) & (pair < WIDTH // 2)
    position = tl.load(positions + line // HEADS, mask=line < lines, other=0).to(tl.int64)
    position = tl.maximum(position - BACK, 0)
    cos = tl.load(table + position * WIDTH + pair, mask=mask).to(tl.float32)
    sin = tl.load(table + position * WIDTH + WIDTH // 2 + pair, mask=mask).to(tl.float32)
    if UNDO:
        sin = -sin
    first = x + line // HEADS * x_row + line % HEADS * x_head + pair * (2 if INTERLEAVED else 1)
    second = first + (1 if INTERLEAVED else WIDTH // 2)
    a, b = tl.load(first, mask=mask).to(tl.float32), tl.load(second, mask=mask).to(tl.float32)
    store_as(first, a * cos - b * sin, mask)
    store_as(second, b * cos + a * sin, mask)


@triton.jit(do_not_specialize=["rows"])
def _activate(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < rows.to(tl.int64) * WIDTH
    at = x + index // WIDTH * WIDTH + index if GATED else x + index
    z = tl.load(at, mask=mask, other=0.0).to(tl.float32)
    up = tl.load(at + WIDTH, mask=mask, other=0.0).to(tl.float32) if GATED else None
    store_as(y + index, activated(z, up, ACTIVATION, LIMIT), mask)


@triton.jit(do_not_specialize=["lines"])
def _apply_gate(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    gates: tl.tensor,
    gates_row: tl.tensor,
    gates_head: tl.tensor,
    lines: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    await_inputs()
    line, channel = own_lines(LINES), tl.arange(0, PADDED)[None, :]
    row, head, mask = line // HEADS, line % HEADS, (line < lines) & (channel < WIDTH)
    own = gates + row * gates_row + head * gates_head + channel % GATES
    gate = tl.load(own, mask=mask, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        gate = activated(gate, None, ACTIVATION, None)
    at = x + row * x_row + head * x_head + channel
    store_as(at, tl.load(at, mask=mask, other=0.0).to(tl.float32) * gate, mask)


@triton.jit(do_not_specialize=["lines"], do_not_specialize_on_alignment=["positions"])
def _scale_by_position(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    positions: tl.tensor,
    beta: tl.tensor,
    lines: tl.tensor,
    PERIOD: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    await_inputs()
    line, channel = own_lines(LINES), tl.arange(0, PADDED)[None, :]
    periods = tl.load(positions + line // HEADS, mask=line < lines, other=0) // PERIOD
    scale = 1 + beta * tl.log(1 + periods.to(tl.float32))
    at = x + line // HEADS * x_row + line % HEADS * x_head + channel
    mask = (line < lines) & (channel < WIDTH)
    store_as(at, tl.load(at, mask=mask, other=0.0).to(tl.float32) * scale, mask)


@triton.jit(do_not_specialize=["lines", "scales_run"])
def _quantize_fp8(
    x: tl.tensor,
    x_row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scales_run: tl.tensor,
    lines: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    await_inputs()
    line, runs = own_lines(LINES), (WIDTH + RUN - 1) // RUN
    row, channel = line // runs, line % runs * RUN + tl.arange(0, RUN)[None, :]
    mask = (line < lines) & (channel < WIDTH)
    values = tl.load(x + row * x_row + channel, mask=mask, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), 1e-30)[:, None], FP8_MAX)
    tl.store(codes + row * WIDTH + channel, to_fp8(tl.div_rn(values, scale)), mask=mask)
    # The codes would hide a NaN or an infinity. Either one times 0 is NaN, which the scale carries.
    scale += tl.sum(values * 0.0, 1)[:, None]
    tl.store(scales + line % runs * scales_run + row, scale, mask=line < lines)


@triton.jit
def _affine_logits(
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
def _hyper_connection(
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
    await_inputs()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    source, target = tl.arange(0, PADDED)[None, :, None], tl.arange(0, PADDED)[None, None, :]
    logits, y = logits + tl.minimum(row, rows - 1) * logits_row, y + row * LINES * (N + 1)
    into = tl.sigmoid(_affine_logits(logits, scales, offsets, source, source < N, 0)) + eps
    tl.store(y + source, into, mask=(row < rows) & (source < N))
    tl.store(y + N, 0.0, mask=row < rows)
    if LINES > 1:
        out = 2 * tl.sigmoid(_affine_logits(logits, scales, offsets, N + target, target < N, 1))
        tl.store(y + (1 + target) * (N + 1) + N, out, mask=(row < rows) & (target < N))
        real = (source < N) & (target < N)
        shares = _affine_logits(logits, scales, offsets, (2 + source) * N + target, real, 2)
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
    await_inputs()
    row, line = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[:, None]
    channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    weights += row * weights_row + line * weights_line
    sums = tl.zeros((PADDED, BLOCK), tl.float32)
    for i in tl.static_range(N + (update is not None)):
        at = streams + row * streams_row + i * streams_head if i < N else update + row * update_row
        values = tl.load(at + channel, mask=channel < WIDTH, other=0.0).to(tl.float32)
        sums += tl.load(weights + i, mask=line < LINES, other=0.0) * values
    store_as(y + (row * LINES + line) * WIDTH + channel, sums, (line < LINES) & (channel < WIDTH))
