"""Triton kernels that write the KV cache, and first norm and rotate what goes into it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.gpu.device import Gpu
from chitu.ops.triton.common import (
    UNALIGNED_ROWS,
    as_bytes_if_fp8,
    await_inputs,
    next_power_of_2,
    store_as,
)
from chitu.ops.triton.pointwise import BLOCK, line_grid, own_lines
from chitu.ops.types import Batch, PagedCache, QKOptions


def write_kv(
    gpu: Gpu, x: Tensor, batch: Batch, cache: PagedCache, channel: int, scale: float
) -> None:
    data = as_bytes_if_fp8(cache.data)[..., channel:]
    grid, lines, sizes = line_grid(x)
    places = (batch.slots, batch.positions, cache.table, cache.table.stride(0))
    arguments = (x, *x.stride()[:2], *places, data, *data.stride()[:3], scale, lines)
    page = {"PAGE": cache.page_tokens, "ENTRIES": data.shape[2], "STRIDE": cache.stride}
    gpu.launch(_write_kv, grid, *arguments, **page, **sizes)


def prepare_qkv(
    gpu: Gpu, qkv: Sequence[Tensor], how: QKOptions, batch: Batch, cache: PagedCache, y: Tensor
) -> None:
    """Norms and rotates the queries into y, and the keys into the cache, beside their values."""
    (q, k, v), data = qkv, as_bytes_if_fp8(cache.data)
    (rows, queries, width), cached = q.shape, k.shape[1]
    assert k.stride(1) == v.stride(1) == width
    rotated = 0 if how.table is None else how.table.shape[1]
    lines = max(BLOCK // 2 // triton.next_power_of_2(width), 1)
    programs = triton.cdiv(rows * queries, lines) + triton.cdiv(rows * cached, lines)
    gpu.launch(
        _prepare_qkv,
        (programs,),
        *(q, k, v, *q.stride()[:2], k.stride(0), v.stride(0), y, rows),
        *(*(how.norms or (None, None)), how.eps, how.table, how.positions),
        *(1 / scale for scale in how.kv_scales),
        *(batch.slots, batch.positions, cache.table, cache.table.stride(0)),
        *(data, *data.stride()[:3]),
        PAGE=cache.page_tokens,
        QUERIES=queries,
        CACHED=cached,
        WIDTH=width,
        ROTATED=rotated,
        INTERLEAVED=how.interleaved,
        LINES=lines,
    )


def prepare_latents(
    gpu: Gpu,
    q: Tensor,
    latent: Tensor,
    key: Tensor,
    norm: tuple[Tensor, float],
    rotary: tuple[Tensor, bool],
    batch: Batch,
    cache: PagedCache,
    scale: float,
) -> None:
    (rows, heads, rotated), data = q.shape, as_bytes_if_fp8(cache.data)
    gpu.launch(
        _prepare_latents,
        (rows,),
        *(q, *q.stride()[:2], latent, latent.stride(0), key, key.stride(0), *norm, rotary[0]),
        *(batch.slots, batch.positions, cache.table, cache.table.stride(0)),
        *(data, data.stride(0), data.stride(2), float(scale)),
        PAGE=cache.page_tokens,
        HEADS=heads,
        RANK=latent.shape[1],
        ROTATED=rotated,
        INTERLEAVED=rotary[1],
    )


@triton.jit(do_not_specialize=["lines", "table_row"], **UNALIGNED_ROWS)
def _write_kv(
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
    scale: tl.tensor,
    lines: tl.tensor,
    PAGE: tl.constexpr,
    ENTRIES: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    await_inputs()
    line, channel = own_lines(LINES), tl.arange(0, PADDED)[None, :]
    row, head = line // HEADS, line % HEADS
    slot = tl.load(slots + row, mask=line < lines, other=-1)
    position = tl.load(positions + row, mask=slot >= 0, other=0)
    page = tl.load(table + slot * table_row + position // PAGE, mask=slot >= 0, other=0)
    mask = (slot >= 0) & ((position + 1) % STRIDE == 0) & (channel < WIDTH)
    if ENTRIES * STRIDE < PAGE:  # a ring buffer: of the rows that share an entry, the last wins
        lapped = (position % PAGE + ENTRIES < PAGE) & (line + ENTRIES * HEADS < lines)
        mask &= tl.load(slots + row + ENTRIES, mask=lapped, other=-1) != slot
    values = tl.load(x + row * x_row + head * x_head + channel, mask=mask).to(tl.float32)
    at = cache + page.to(tl.int64) * cache_page + head * cache_head
    at += position % PAGE // STRIDE % ENTRIES * cache_entry
    store_as(at + channel, values * scale, mask)


@triton.jit
def _norm_and_rotate(
    source: tl.tensor,
    target: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    position: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """A head is read as the first and second channels of its rotary pairs, and then the rest."""
    pair = tl.arange(0, next_power_of_2(ROTATED // 2))[None, :]
    first = 2 * pair if INTERLEAVED else pair
    second = first + (1 if INTERLEAVED else ROTATED // 2)
    rest = ROTATED + tl.arange(0, next_power_of_2(WIDTH - ROTATED))[None, :]
    paired, unpaired = real & (pair < ROTATED // 2), real & (rest < WIDTH)
    a = tl.load(source + first, mask=paired, other=0.0).to(tl.float32)
    b = tl.load(source + second, mask=paired, other=0.0).to(tl.float32)
    c = tl.load(source + rest, mask=unpaired, other=0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt((tl.sum(a * a + b * b, 1) + tl.sum(c * c, 1)) / WIDTH + eps)[:, None]
        a *= factor * tl.load(weight + first, mask=pair < ROTATED // 2)
        b *= factor * tl.load(weight + second, mask=pair < ROTATED // 2)
        c *= factor * tl.load(weight + rest, mask=rest < WIDTH)
    if scale is not None:
        a, b, c = a * scale, b * scale, c * scale
    if ROTATED:
        angles += position.to(tl.int64) * ROTATED + pair
        cos = tl.load(angles, mask=paired).to(tl.float32)
        sin = tl.load(angles + ROTATED // 2, mask=paired).to(tl.float32)
        store_as(target + first, a * cos - b * sin, paired)
        store_as(target + second, b * cos + a * sin, paired)
    if ROTATED < WIDTH:
        store_as(target + rest, c, unpaired)


@triton.jit(do_not_specialize=["rows", "table_row"], **UNALIGNED_ROWS)
def _prepare_qkv(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    k_row: tl.tensor,
    v_row: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    rotary_positions: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    cache: tl.tensor,
    cache_page: tl.tensor,
    cache_head: tl.tensor,
    cache_entry: tl.tensor,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    CACHED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """The first programs take queries, and the others keys and values."""
    await_inputs()
    line, query_programs = own_lines(LINES), tl.cdiv(rows * QUERIES, LINES)
    if tl.program_id(0) < query_programs:
        row, head = line // QUERIES, line % QUERIES
        if rotary_positions is not None:
            position = tl.load(rotary_positions + row, mask=row < rows, other=0)
        else:
            position = tl.load(positions + row, mask=row < rows, other=0)
        _norm_and_rotate(
            q + row * q_row + head * q_head, y + line * WIDTH, row < rows,
            q_weight, eps, angles, position, None, WIDTH, ROTATED, INTERLEAVED,
        )  # fmt: skip
    else:
        line -= query_programs * LINES
        row, head = line // CACHED, line % CACHED
        slot = tl.load(slots + row, mask=row < rows, other=-1)
        position = tl.load(positions + row, mask=row < rows, other=0)
        page = tl.load(table + slot * table_row + position // PAGE, mask=slot >= 0, other=0)
        entry = cache + page.to(tl.int64) * cache_page + head * cache_head
        entry += position % PAGE * cache_entry
        channel = tl.arange(0, next_power_of_2(WIDTH))[None, :]
        mask = (slot >= 0) & (channel < WIDTH)
        values = tl.load(v + row * v_row + head * WIDTH + channel, mask=mask).to(tl.float32)
        if rotary_positions is not None:
            position = tl.load(rotary_positions + row, mask=row < rows, other=0)
        _norm_and_rotate(
            k + row * k_row + head * WIDTH, entry, slot >= 0,
            k_weight, eps, angles, position, k_scale, WIDTH, ROTATED, INTERLEAVED,
        )  # fmt: skip
        store_as(entry + WIDTH + channel, values * v_scale, mask)


@triton.jit(do_not_specialize=["table_row"], **UNALIGNED_ROWS)
def _prepare_latents(
    q: tl.tensor,
    q_row: tl.tensor,
    q_head: tl.tensor,
    latent: tl.tensor,
    latent_row: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    table_row: tl.tensor,
    cache: tl.tensor,
    cache_page: tl.tensor,
    cache_entry: tl.tensor,
    scale: tl.tensor,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    await_inputs()
    row, head = own_lines(1), tl.arange(0, next_power_of_2(HEADS))[:, None]
    slot, position = tl.load(slots + row), tl.load(positions + row)
    page = tl.load(table + slot * table_row + position // PAGE, mask=slot >= 0, other=0)
    entry = cache + page.to(tl.int64) * cache_page + position % PAGE * cache_entry
    queries = q + row * q_row + head * q_head
    _norm_and_rotate(
        queries, queries, head < HEADS,
        None, eps, angles, position + 0 * head, None, ROTATED, ROTATED, INTERLEAVED,
    )  # fmt: skip
    _norm_and_rotate(
        key + row * key_row, entry + RANK, slot >= 0,
        None, eps, angles, position, scale, ROTATED, ROTATED, INTERLEAVED,
    )  # fmt: skip
    _norm_and_rotate(
        latent + row * latent_row, entry, slot >= 0,
        weight, eps, None, position, scale, RANK, 0, False,
    )  # fmt: skip
