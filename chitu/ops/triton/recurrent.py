"""Triton kernels that continue from a slot's earlier tokens: convolution and pooling."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import UNALIGNED_ROWS, activated, await_inputs, store_as
from chitu.ops.types import Activation, Batch, PagedCache, WithHistory

UNSPECIALIZED = {"do_not_specialize": ["table_row"], **UNALIGNED_ROWS}


def causal_conv1d(
    gpu: Gpu,
    recent: WithHistory,
    weights: Tensor,
    batch: Batch,
    bias: Tensor | None,
    activation: Activation | None,
    y: Tensor,
) -> None:
    (rows, heads, width), past = y.shape, recent.past
    gpu.launch(
        _causal_conv1d,
        (rows, triton.cdiv(heads * width, 1024)),
        *(*history_arguments(recent), *paging_arguments(batch, past)),
        *(weights, weights.stride(0), bias, y),
        ACTIVATION=activation,
        **page_sizes(past),
        TAPS=len(weights),
        HEADS=heads,
        WIDTH=width,
        BLOCK=1024,
    )


def compress(gpu: Gpu, recent: WithHistory, offsets: Tensor, batch: Batch, y: Tensor) -> None:
    (rows, width), (ratio, wide), past = y.shape, offsets.shape, recent.past
    gpu.launch(
        _compress,
        (rows, triton.cdiv(width, 64)),
        *(*history_arguments(recent), *paging_arguments(batch, past), offsets, y),
        **page_sizes(past),
        RATIO=ratio,
        WIDTH=width,
        WIDE=wide,
        SLOTS=triton.next_power_of_2(ratio * wide // width),
        BLOCK=64,
    )


def history_arguments(recent: WithHistory) -> tuple[Any, ...]:
    x, data = recent.x, recent.past.data
    return x, *x.stride()[:2], data, data.stride(0)


def paging_arguments(batch: Batch, cache: PagedCache) -> tuple[Any, ...]:
    return batch.slots, batch.positions, cache.table, cache.table.stride(0)


def page_sizes(past: PagedCache) -> dict[str, int]:
    return {"PAGE": past.page_tokens, "KEPT": past.data.shape[2]}


@triton.jit
def load_input(
    fresh: tl.tensor,
    is_fresh: tl.tensor,
    past: tl.tensor,
    past_page: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    PAGE: tl.constexpr,
    KEPT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A token's channels: at `fresh` if it is of this step, or else in its slot's pages."""
    # Each mask is one comparison, as the interpreter can't spread a scalar's truth over a vector.
    earlier, position = tl.where(is_fresh, -1, position), tl.maximum(position, 0)
    page = tl.load(table + position // PAGE, mask=earlier >= 0, other=0).to(tl.int64)
    at = past + page * past_page + (head * KEPT + position % PAGE % KEPT) * WIDTH + channel
    old = tl.load(at, mask=tl.where(mask, earlier, -1) >= 0, other=0.0)
    new = tl.load(fresh + channel, mask=tl.where(mask, tl.where(is_fresh, 1, 0), 0) > 0, other=0.0)
    return old + new.to(tl.float32)


@triton.jit(**UNSPECIALIZED)
def _causal_conv1d(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    past: tl.tensor,
    past_page: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    weights: tl.tensor,
    weights_row: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    PAGE: tl.constexpr,
    KEPT: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position, mask = tl.load(slots + row), tl.load(positions + row), index < HEADS * WIDTH
    head, sums = index // WIDTH, tl.zeros((BLOCK,), tl.float32)
    table += slot * table_row
    for back in tl.static_range(TAPS):
        is_fresh = tl.load(slots + row - back, mask=row >= back, other=-2) == slot
        fresh = x + (row - back) * x_row + head * x_head
        value = load_input(
            fresh,
            is_fresh,
            past,
            past_page,
            table,
            position - back,
            head,
            index % WIDTH,
            mask,
            PAGE,
            KEPT,
            WIDTH,
        )
        sums += value * tl.load(weights + (TAPS - 1 - back) * weights_row + index, mask=mask)
    if bias is not None:
        sums += tl.load(bias + index, mask=mask)
    if ACTIVATION is not None:
        sums = activated(sums, None, ACTIVATION, None)
    store_as(y + row * HEADS * WIDTH + index, sums, mask)


@triton.jit(**UNSPECIALIZED)
def _compress(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    past: tl.tensor,
    past_page: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    offsets: tl.tensor,
    y: tl.tensor,
    PAGE: tl.constexpr,
    KEPT: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDE: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position = tl.load(slots + row), tl.load(positions + row)
    mean = tl.zeros((BLOCK,), tl.float32)
    if (position + 1) % RATIO == 0:
        back = tl.arange(0, SLOTS)[:, None]
        counts = (back < RATIO * WIDE // WIDTH) & (back <= position)
        channel = tl.where(back < RATIO, WIDE - WIDTH, 0) + column[None, :]
        mask, earlier = counts & (column < WIDTH)[None, :], tl.where(counts, position - back, -1)
        is_fresh = tl.load(slots + row - back, mask=row >= back, other=-2) == slot
        fresh, pages = x + (row - back) * x_row, table + slot * table_row
        values = load_input(
            fresh, is_fresh, past, past_page, pages, earlier, 0, channel, mask, PAGE, KEPT, 2 * WIDE
        )
        gates = load_input(
            fresh,
            is_fresh,
            past,
            past_page,
            pages,
            earlier,
            0,
            WIDE + channel,
            mask,
            PAGE,
            KEPT,
            2 * WIDE,
        )
        gates += tl.load(
            offsets + (RATIO - 1 - back % RATIO) * WIDE + channel, mask=mask, other=0.0
        )
        gates = tl.where(counts, gates, float("-inf"))
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        mean = tl.sum(weights * values, 0) / tl.sum(weights, 0)
    store_as(y + row * WIDTH + column, mean, column < WIDTH)
