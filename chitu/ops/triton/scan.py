"""The delta rule and Mamba-2 in Triton: token by token when decoding, and in chunks for prompts."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.batch import AttentionPart
from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.attention import FIELDS, Schedule
from chitu.ops.triton.common import UNALIGNED_ROWS, await_inputs, softplus, store_as, tile_side
from chitu.ops.triton.recurrent import history_arguments, load_input, page_sizes, paging_arguments
from chitu.ops.types import Batch, PagedCache, WithHistory

WHOLE_SPANS = 1 << 30  # tokens of a tile, so that each request has just one
CHUNK, COLUMNS, WARPS = 16, 32, 4


def scan(
    gpu: Gpu,
    part: AttentionPart,
    q: Tensor,
    inputs: Sequence[WithHistory],
    rates: tuple[Tensor, Tensor, Tensor | None],
    batch: Batch,
    states: PagedCache,
    lag: int,
    y: Tensor,
    *,
    in_chunks: bool,
) -> None:
    """`inputs` are the keys, values and gates. Only Mamba has the last of `rates`, its D.

    A program has some columns of one state.
    """
    spans = part.plan(WHOLE_SPANS, lambda: Schedule(gpu, WHOLE_SPANS)).tiles
    (_, heads, width), data = y.shape, states.data
    gpu.launch(
        _scan,
        (len(spans), heads, triton.cdiv(width, COLUMNS)),
        *(spans, part.rows.start, q, *q.stride()[:2]),
        *(each for recent in inputs for each in history_arguments(recent)),
        *(*paging_arguments(batch, states), *rates, data, *data.stride()[:2], y),
        **page_sizes(inputs[0].past),
        LAG=lag,
        HEADS=heads,
        GROUP=heads // q.shape[1],
        KEY=q.shape[2],
        PADDED_KEY=tile_side(q.shape[2]),
        VALUE=width,
        COLUMNS=COLUMNS,
        CHUNK=CHUNK if in_chunks else 1,
        PRECISION="tf32" if y.dtype != torch.float32 and gpu.capability else "ieee",
        num_warps=WARPS,
    )


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def _advance(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    DELTA: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The state after a chunk of tokens, and their outputs. Each argument has a row for each token.

    Token t adds key × change to the state, and Mamba's change is beta × value. Under the delta rule
    it depends on the earlier ones, which makes a triangular system:
    (1 + overlaps) changes = beta (value - what the old state recalls).
    """
    CHUNK: tl.constexpr = key.shape[0]
    if CHUNK == 1:
        state *= tl.exp(log_decay)
        if DELTA:
            value -= tl.sum(state * tl.trans(key), 0)[None, :]
        state += tl.trans(key) * (beta * value)
        y = tl.sum(state * tl.trans(query), 0)[None, :]
    else:
        t, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        # Triton 3.6 fails to compile cumsum on a column.
        so_far = tl.sum(tl.where(j <= t, tl.trans(log_decay), 0.0), 1)[:, None]
        whole = tl.sum(log_decay)
        decays = tl.exp(tl.where(j <= t, so_far - tl.trans(so_far), float("-inf")))
        if DELTA:
            overlaps = beta * decays * tl.dot(key, tl.trans(key), input_precision=PRECISION)
            # The inverse of each block on the diagonal, from those of its halves.
            inverse = tl.where(t == j, 1.0, tl.where((t == j + 1) & (j % 2 == 0), -overlaps, 0.0))
            for level in tl.static_range(1, _log2(CHUNK)):
                corner = tl.where(((t ^ j) >> level == 1) & (j < t), overlaps, 0.0)
                corner = tl.dot(corner, inverse, input_precision=PRECISION)
                inverse -= tl.dot(inverse, corner, input_precision=PRECISION)
            recalled = tl.exp(so_far) * tl.dot(key, state, input_precision=PRECISION)
            changes = tl.dot(inverse, beta * (value - recalled), input_precision=PRECISION)
        else:
            changes = beta * value
        scores = decays * tl.dot(query, tl.trans(key), input_precision=PRECISION)
        y = tl.exp(so_far) * tl.dot(query, state, input_precision=PRECISION)
        y = tl.dot(scores, changes, y, input_precision=PRECISION)
        changes *= tl.exp(whole - so_far)
        state = tl.dot(tl.trans(key), changes, state * tl.exp(whole), input_precision=PRECISION)
    return state, y


@triton.jit(do_not_specialize=["table_row", "part_row"], **UNALIGNED_ROWS)
def _scan(
    spans: tl.tensor,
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
    skips: tl.tensor,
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
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DELTA: tl.constexpr = skips is None
    GATES: tl.constexpr = 2 if DELTA else 1
    await_inputs()
    rows = tl.load(spans + FIELDS * tl.program_id(0) + 1)
    if rows == 0:
        return
    first_row = (part_row + tl.load(spans + FIELDS * tl.program_id(0))).to(tl.int64)
    head, column = tl.program_id(1), (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    key_head, channel = head // GROUP, tl.arange(0, PADDED_KEY)[None, :]
    start = tl.load(positions + first_row)
    end = start + rows
    committed = end - tl.minimum(LAG, rows - 1)
    table += tl.load(slots + first_row) * table_row
    states += head.to(tl.int64) * state_head
    state_row = tl.arange(0, PADDED_KEY)[:, None]
    cells, counts = state_row * VALUE + column, KEY * VALUE + column
    real = (state_row < KEY) & (column < VALUE)

    entry = states + tl.load(table + tl.maximum(start - 1, 0) // PAGE).to(tl.int64) * state_page
    state = tl.load(entry + cells, mask=tl.where(real, start, 0) > 0, other=0.0)
    taken = tl.max(tl.load(entry + counts, mask=tl.where(column < VALUE, start, 0) > 0, other=0.0))
    first = tl.minimum(tl.maximum(taken.to(tl.int32), tl.maximum(start - LAG, 0)), start)
    rate, bias = tl.exp(tl.load(rates + head)), tl.load(biases + head)
    while first < end:
        # A chunk ends wherever the state may have to be saved.
        done = tl.minimum(first + CHUNK, (first // PAGE + 1) * PAGE)
        done = tl.minimum(done, tl.where(first < committed, committed, end))
        position = first + tl.arange(0, CHUNK)[:, None]
        row, live = first_row + position - start, position < done
        position, is_fresh = tl.minimum(position, done - 1), live & (position >= start)
        key = load_input(
            k + row * k_row + key_head * k_head, is_fresh, past_k, k_page, table, position,
            key_head, channel, live & (channel < KEY), PAGE, KEPT, KEY,
        )  # fmt: skip
        value = load_input(
            v + row * v_row + head * v_head, is_fresh, past_v, v_page, table, position,
            head, column, live & (column < VALUE), PAGE, KEPT, VALUE,
        )  # fmt: skip
        gates = g + row * g_row + head * g_head
        a = load_input(
            gates, is_fresh, past_g, g_page, table, position, head, 0, live, PAGE, KEPT, GATES
        )
        at = q + row * q_row + key_head * q_head + channel
        query = tl.load(at, mask=is_fresh & (channel < KEY), other=0.0).to(tl.float32)
        time = tl.where(live, softplus(a + bias), 0.0)
        if DELTA:
            b = load_input(
                gates, is_fresh, past_g, g_page, table, position, head, 1, live, PAGE, KEPT, GATES
            )
            query *= tl.rsqrt((tl.sum(query * query, 1) + 1e-6) * KEY)[:, None]
            key *= tl.rsqrt(tl.sum(key * key, 1) + 1e-6)[:, None]
            beta = tl.sigmoid(b)
        else:
            beta = time
        state, out = _advance(state, query, key, value, -rate * time, beta, DELTA, PRECISION)
        if not DELTA:
            out += tl.load(skips + head) * value
        store_as(y + (row * HEADS + head) * VALUE + column, out, is_fresh & (column < VALUE))
        if (done > start) & ((done == committed) | ((done < committed) & (done % PAGE == 0))):
            last = tl.where(done == committed, end, done) - 1
            for page in range((done - 1) // PAGE, last // PAGE + 1):
                saved = states + tl.load(table + page).to(tl.int64) * state_page
                tl.store(saved + cells, state, mask=real)
                tl.store(saved + counts, done.to(tl.float32), mask=column < VALUE)
        first = done
