"""Triton kernels that continue from a slot's earlier tokens: convolution, pooling, delta rule."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.batch import AttentionPart
from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.attention import QueryTiles
from chitu.ops.triton.common import softplus, store_as
from chitu.ops.types import Batch, PagedCache, WithHistory

WHOLE_RUNS = 1 << 30  # tokens of a tile, so that each request has just one
UNSPECIALIZED = {
    "do_not_specialize": ["table_row"],
    "do_not_specialize_on_alignment": ["slots", "positions", "table"],
}


def causal_conv1d(gpu: Gpu, recent: WithHistory, weights: Tensor, batch: Batch, y: Tensor) -> None:
    (rows, heads, width), past = y.shape, recent.past
    gpu.launch(
        _causal_conv1d,
        (rows, triton.cdiv(heads * width, 1024)),
        *(*_recent(recent), *_paging(batch, past), weights, weights.stride(0), y),
        **_page(past),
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
        *(*_recent(recent), *_paging(batch, past), offsets, y),
        **_page(past),
        RATIO=ratio,
        WIDTH=width,
        WIDE=wide,
        SLOTS=triton.next_power_of_2(ratio * wide // width),
        BLOCK=64,
    )


def delta_rule(
    gpu: Gpu,
    part: AttentionPart,
    q: Tensor,
    inputs: Sequence[WithHistory],
    rates: tuple[Tensor, Tensor],
    batch: Batch,
    states: PagedCache,
    lag: int,
    y: Tensor,
) -> None:
    """`inputs` are the keys, values and gates. A program has some columns of one state."""
    runs = part.plan(("tiles", WHOLE_RUNS), lambda: QueryTiles(gpu, WHOLE_RUNS)).tiles
    assert runs is not None
    (_, heads, width), data = y.shape, states.data
    gpu.launch(
        _delta_rule,
        (len(runs), heads, triton.cdiv(width, 32)),
        *(runs, part.rows.start, q, *q.stride()[:2]),
        *(each for recent in inputs for each in _recent(recent)),
        *(*_paging(batch, states), *rates, data, *data.stride()[:2], y),
        **_page(inputs[0].past),
        LAG=lag,
        HEADS=heads,
        GROUP=heads // q.shape[1],
        KEY=q.shape[2],
        PADDED_KEY=triton.next_power_of_2(q.shape[2]),
        VALUE=width,
        COLUMNS=32,
    )


def _recent(recent: WithHistory) -> tuple[Any, ...]:
    x, data = recent.x, recent.past.data
    return x, *x.stride()[:2], data, data.stride(0)


def _paging(batch: Batch, cache: PagedCache) -> tuple[Any, ...]:
    return batch.slots, batch.positions, cache.table, cache.table.stride(0)


def _page(past: PagedCache) -> dict[str, int]:
    return {"PAGE": past.page_tokens, "KEPT": past.data.shape[2]}


@triton.jit
def _load_input(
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
    y: tl.tensor,
    PAGE: tl.constexpr,
    KEPT: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position, mask = tl.load(slots + row), tl.load(positions + row), index < HEADS * WIDTH
    head, sums = index // WIDTH, tl.zeros((BLOCK,), tl.float32)
    table += slot * table_row
    for back in tl.static_range(TAPS):
        is_fresh = tl.load(slots + row - back, mask=row >= back, other=-2) == slot
        fresh = x + (row - back) * x_row + head * x_head
        value = _load_input(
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
    store_as(y + row * HEADS * WIDTH + index, sums * tl.sigmoid(sums), mask)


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
        values = _load_input(
            fresh, is_fresh, past, past_page, pages, earlier, 0, channel, mask, PAGE, KEPT, 2 * WIDE
        )
        gates = _load_input(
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


@triton.jit(
    do_not_specialize=["table_row", "part_row"],
    do_not_specialize_on_alignment=["slots", "positions", "table"],
)
def _delta_rule(
    runs: tl.tensor,
    part_row: tl.tensor,
    q: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k: tl.tensor,
    k_row: tl.tensor,
    k_head: tl.tensor,
    past_k: tl.tensor,
    k_page: tl.tensor,
    v: tl.tensor,
    v_row: tl.tensor,
    v_head: tl.tensor,
    past_v: tl.tensor,
    v_page: tl.tensor,
    g: tl.tensor,
    g_row: tl.tensor,
    g_head: tl.tensor,
    past_g: tl.tensor,
    g_page: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    states: tl.tensor,
    state_page: tl.tensor,
    state_head: tl.tensor,
    y: tl.tensor,
    PAGE: tl.constexpr,
    KEPT: tl.constexpr,
    LAG: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.load(runs + 3 * tl.program_id(0) + 1)
    if rows == 0:
        return
    first_row = (part_row + tl.load(runs + 3 * tl.program_id(0))).to(tl.int64)
    head, column = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    key_head, channel, pair = head // GROUP, tl.arange(0, PADDED_KEY), tl.arange(0, 2)
    start = tl.load(positions + first_row)
    end = start + rows
    committed = end - tl.minimum(LAG, rows - 1)
    table += tl.load(slots + first_row) * table_row
    states += head.to(tl.int64) * state_head
    cells, counts = channel[:, None] * VALUE + column[None, :], KEY * VALUE + column
    real = (channel < KEY)[:, None] & (column < VALUE)[None, :]

    entry = states + tl.load(table + tl.maximum(start - 1, 0) // PAGE).to(tl.int64) * state_page
    state = tl.load(entry + cells, mask=tl.where(real, start, 0) > 0, other=0.0)
    taken = tl.max(
        tl.load(entry + counts, mask=tl.where(column < VALUE, start, 0) > 0, other=0.0), 0
    )
    first = tl.minimum(tl.maximum(taken.to(tl.int32), tl.maximum(start - LAG, 0)), start)
    rate, bias = tl.exp(tl.load(rates + head)), tl.load(biases + head)
    for step in range(end - first):
        position = first + step
        row, is_fresh = first_row + position - start, position >= start
        key = _load_input(
            k + row * k_row + key_head * k_head,
            is_fresh,
            past_k,
            k_page,
            table,
            position,
            key_head,
            channel,
            channel < KEY,
            PAGE,
            KEPT,
            KEY,
        )
        value = _load_input(
            v + row * v_row + head * v_head,
            is_fresh,
            past_v,
            v_page,
            table,
            position,
            head,
            column,
            column < VALUE,
            PAGE,
            KEPT,
            VALUE,
        )
        a, b = tl.split(
            _load_input(
                g + row * g_row + head * g_head,
                is_fresh,
                past_g,
                g_page,
                table,
                position,
                head,
                pair,
                pair < 2,
                PAGE,
                KEPT,
                2,
            )
        )
        key = (key * tl.rsqrt(tl.sum(key * key, 0) + 1e-6))[:, None]
        state *= tl.exp(-rate * softplus(a + bias))
        state += key * ((value - tl.sum(state * key, 0)) / (1 + tl.exp(-b)))[None, :]
        if is_fresh:
            at = q + row * q_row + key_head * q_head + channel
            query = tl.load(at, mask=channel < KEY, other=0.0).to(tl.float32)
            query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY)
            out = tl.sum(state * query[:, None], 0)
            store_as(y + (row * HEADS + head) * VALUE + column, out, column < VALUE)
            done = position + 1
            if (done == committed) | ((done < committed) & (done % PAGE == 0)):
                for page in range(
                    position // PAGE, tl.where(done == committed, end - 1, position) // PAGE + 1
                ):
                    saved = states + tl.load(table + page).to(tl.int64) * state_page
                    tl.store(saved + cells, state, mask=real)
                    tl.store(saved + counts, done.to(tl.float32), mask=column < VALUE)
