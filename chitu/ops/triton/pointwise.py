"""Kernels that read and write each activation once. A program takes a few lines: rows, or heads."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.interface import Batch, PagedCache
from chitu.ops.triton.numbers import FP8_LARGEST, as_type, put, to_fp8

BLOCK = 2048  # values for a program, unless one line has more


def norm(
    card: Gpu,
    x: Tensor,
    weight: Tensor,
    eps: float,
    y: Tensor,
    update: Tensor | None,
    scale: float,
    bias: Tensor | None = None,
) -> None:
    """x first gains scale × update, in place. `update` has no heads. With a bias, a layer norm."""
    x = x if x.dim() == 3 else x[:, None]
    grid, lines, sizes = _cut(x)
    step = 0 if update is None else update.stride(0)
    arguments = (x, *x.stride()[:2], update, step, scale, weight, bias, eps, y, lines)
    card.launch(_norm, grid, *arguments, **sizes)


def rotate(
    card: Gpu,
    x: Tensor,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    back: int,
    undo: bool,
) -> None:
    grid, lines, sizes = _cut(x)
    arguments = (x, *x.stride()[:2], positions, table, lines)
    card.launch(_rotate, grid, *arguments, INTERLEAVED=interleaved, BACK=back, UNDO=undo, **sizes)


def store(card: Gpu, x: Tensor, batch: Batch, cache: PagedCache, channel: int) -> None:
    data = as_bytes_if_fp8(cache.data)[..., channel:]
    grid, lines, sizes = _cut(x)
    places = (batch.slots, batch.positions, cache.table, cache.table.stride(0))
    arguments = (x, *x.stride()[:2], *places, data, *data.stride()[:3], lines)
    page = {"PAGE": cache.page_tokens, "ENTRIES": data.shape[2], "STRIDE": cache.stride}
    card.launch(_store, grid, *arguments, **page, **sizes)


def gate(card: Gpu, both: Tensor, limit: float, y: Tensor) -> None:
    """silu(the first half of a row) × the second."""
    grid = (triton.cdiv(y.numel(), BLOCK),)
    sizes = {"LIMIT": None if math.isinf(limit) else limit, "WIDTH": y.shape[1], "BLOCK": BLOCK}
    card.launch(_gate, grid, both, y, len(y), **sizes)


def gate_by(card: Gpu, x: Tensor, gates: Tensor, silu: bool) -> None:
    x, gates = (each if each.dim() == 3 else each[:, None] for each in (x, gates))
    grid, lines, sizes = _cut(x)
    arguments = (x, *x.stride()[:2], gates, *gates.stride()[:2], lines)
    card.launch(_gate_by, grid, *arguments, SILU=silu, GATES=gates.shape[2], **sizes)


def to_fp8_runs(card: Gpu, x: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """FP8 values, and a scale for each run of a row's inputs."""
    runs = triton.cdiv(x.shape[1], run)
    codes, scales = card.empty(x.shape, torch.uint8), card.empty((len(x), runs), torch.float32)
    sizes = {"WIDTH": x.shape[1], "RUN": run, "LINES": BLOCK // run}
    grid = (triton.cdiv(scales.numel(), BLOCK // run),)
    card.launch(_to_fp8_runs, grid, x, x.stride(0), codes, scales, scales.numel(), **sizes)
    return codes.view(torch.float8_e4m3fn), scales


def as_bytes_if_fp8(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x


def _cut(x: Tensor) -> tuple[tuple[int], int, dict[str, int]]:
    rows, heads, width = x.shape
    padded = triton.next_power_of_2(width)
    lines = max(BLOCK // padded, 1)
    sizes = {"HEADS": heads, "WIDTH": width, "PADDED": padded, "LINES": lines}
    warps = 8 if padded > BLOCK else 4
    return (triton.cdiv(rows * heads, lines),), rows * heads, sizes | {"num_warps": warps}


@triton.jit
def _lines(LINES: tl.constexpr) -> tl.tensor:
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
    line, channel = _lines(LINES), tl.arange(0, PADDED)[None, :]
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
    put(y + line * WIDTH + channel, values, mask)


@triton.jit(do_not_specialize=["lines"])
def _rotate(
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
    line, pair = _lines(LINES), tl.arange(0, PADDED // 2)[None, :]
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
    put(first, a * cos - b * sin, mask)
    put(second, b * cos + a * sin, mask)


@triton.jit(do_not_specialize=["lines", "table_row"])
def _store(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    cache: tl.tensor,
    cache_page: tl.tensor,
    cache_head: tl.tensor,
    cache_entry: tl.tensor,
    lines: tl.tensor,
    PAGE: tl.constexpr,
    ENTRIES: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    line, channel = _lines(LINES), tl.arange(0, PADDED)[None, :]
    row, head = line // HEADS, line % HEADS
    slot = tl.load(slots + row, mask=line < lines, other=-1)
    position = tl.load(positions + row, mask=slot >= 0, other=0)
    page = tl.load(table + slot * table_row + position // PAGE, mask=slot >= 0, other=0)
    mask = (slot >= 0) & ((position + 1) % STRIDE == 0) & (channel < WIDTH)
    if ENTRIES * STRIDE < PAGE:  # of the rows that share an entry, the last has it
        lapped = (position % PAGE + ENTRIES < PAGE) & (line + ENTRIES * HEADS < lines)
        mask &= tl.load(slots + row + ENTRIES, mask=lapped, other=-1) != slot
    values = tl.load(x + row * x_row + head * x_head + channel, mask=mask).to(tl.float32)
    at = cache + page.to(tl.int64) * cache_page + head * cache_head
    at += position % PAGE // STRIDE % ENTRIES * cache_entry
    if cache.dtype.element_ty == tl.uint8:
        tl.store(at + channel, to_fp8(values), mask=mask)
    else:
        put(at + channel, values, mask)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    both: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, mask = index // WIDTH, index < rows.to(tl.int64) * WIDTH
    gates = tl.load(both + row * WIDTH + index, mask=mask, other=0.0).to(tl.float32)
    values = tl.load(both + (row + 1) * WIDTH + index, mask=mask, other=0.0).to(tl.float32)
    if LIMIT is not None:
        gates = tl.where(gates > LIMIT, LIMIT, gates)
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
    put(y + index, gates * tl.sigmoid(gates) * values, mask)


@triton.jit(do_not_specialize=["lines"])
def _gate_by(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    gates: tl.tensor,
    gates_row: tl.tensor,
    gates_head: tl.tensor,
    lines: tl.tensor,
    SILU: tl.constexpr,
    GATES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    line, channel = _lines(LINES), tl.arange(0, PADDED)[None, :]
    row, head, mask = line // HEADS, line % HEADS, (line < lines) & (channel < WIDTH)
    own = gates + row * gates_row + head * gates_head + channel % GATES
    gate = tl.load(own, mask=mask, other=0.0).to(tl.float32)
    factor = gate * tl.sigmoid(gate) if SILU else tl.sigmoid(gate)
    at = x + row * x_row + head * x_head + channel
    put(at, tl.load(at, mask=mask, other=0.0).to(tl.float32) * factor, mask)


@triton.jit(do_not_specialize=["lines"])
def _to_fp8_runs(
    x: tl.tensor,
    x_row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    lines: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    line, runs = _lines(LINES), (WIDTH + RUN - 1) // RUN
    row, channel = line // runs, line % runs * RUN + tl.arange(0, RUN)[None, :]
    mask = (line < lines) & (channel < WIDTH)
    values = tl.load(x + row * x_row + channel, mask=mask, other=0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), 1e-30)[:, None], FP8_LARGEST)
    tl.store(codes + row * WIDTH + channel, to_fp8(tl.div_rn(values, scale)), mask=mask)
    # Adding a zero that a NaN spoils keeps the fault in sight, which the codes would not.
    tl.store(scales + line, scale + tl.sum(values * 0.0, 1)[:, None], mask=line < lines)
