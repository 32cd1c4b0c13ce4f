"""One Triton GEMM for every number format: of a projection, of heads, or grouped by expert.

Weights stay packed in memory, and are dequantized a tile at a time.
"""

from math import isinf, prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from chitu.ops.encoding import Encoding
from chitu.ops.gpu.device import COUNTERS, Gpu
from chitu.ops.gpu.weights import StackedWeights
from chitu.ops.triton.common import (
    FLOAT32_TILE,
    INTERPRETED,
    TYPES,
    Tile,
    activated,
    as_type,
    await_inputs,
    dot,
    store_as,
    tile_for,
)
from chitu.ops.triton.dequantize import (
    dequantize,
    format_of,
    read_factors,
    read_levels,
    scale_run,
    weights_of,
    widened_type,
)
from chitu.ops.triton.pointwise import quantize_fp8
from chitu.ops.types import Activation

# Tiles of rows that pass over the weights together, to share the L2 cache.
SWIZZLE = tl.constexpr(8)
MAX_SPLITS = tl.constexpr(8)
PREFETCHED_LINES = tl.constexpr(8)  # of 128 bytes, for each row of weights


class SortedPairs(NamedTuple):
    """(row, expert) pairs, sorted by expert. y has a row for each pair."""

    tiles: Tensor  # int32 [tiles, 3]: its expert, its first index in `order`, its pairs
    order: Tensor  # int32: the pairs' numbers
    entry_of: Tensor  # int32 [experts]: each one's entry in the stack, or -1 if it is in another
    per_row: int  # pairs that share a row of x
    height: int  # of a tile


class Epilogue(NamedTuple):
    """y = act(the product). Or, if y is half as wide: act(its gate half) × its other half."""

    activation: Activation
    limit: float
    gate_half: int = 0


def fits_fp8_products(encoding: Encoding, inputs: int) -> bool:
    """Whether FP8 codes can be multiplied as they are, with one scale after each dot product."""
    shifted = encoding.has_zeros or encoding.zero or encoding.has_offsets or encoding.scale_zero
    return not (shifted or encoding.super_size or encoding.is_ragged(inputs, 32))


def gemm_tile(gpu: Gpu, stack: StackedWeights, rows: float, inputs: torch.dtype) -> Tile:
    """The tile for multiplying this many rows by each entry of the stack."""
    if stack.operand == torch.float32:
        in_bfloat16 = inputs == torch.bfloat16 and stack.gives_float32
        rows = 1 if gpu.batch_invariant else rows  # a tile's depth orders a router's sums
        return tile_for(gpu, "router", rows) if in_bfloat16 else FLOAT32_TILE
    if stack.operand != torch.float8_e4m3fn:
        return tile_for(gpu, "floats", rows)
    tile = tile_for(gpu, "fp8", rows)
    # A scale is applied after each dot product, so a tile may not cross groups.
    return tile._replace(depth=scale_run(stack, tile.depth))


def gemm(
    gpu: Gpu,
    x: Tensor,
    stack: StackedWeights,
    y: Tensor,
    tile: Tile,
    sorted_pairs: SortedPairs | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    """x and y are [rows, width], or have a head for each of the stack's entries."""
    x_scales, rows = None, len(x)
    if stack.operand == torch.float8_e4m3fn:
        lines = x.flatten(0, -2)
        codes, x_scales = quantize_fp8(gpu, lines, tile.depth)
        x = codes[: len(lines)].view(x.shape)
    x, y = (each if each.dim() == 3 else each[:, None] for each in (x, y))
    tiles, order, entry_of, per_row, height = sorted_pairs or (None, None, None, 1, tile.rows)
    row_tiles = triton.cdiv(rows, height) if tiles is None else len(tiles)
    grid = (row_tiles * triton.cdiv(stack.outputs, tile.columns), x.shape[1])
    splits, partials = _splits(gpu, tile, prod(grid), stack.inputs), None
    if tile.programs and not gpu.batch_invariant:
        count = prod(grid) * splits if splits > 1 else 1
        partials = gpu.empty((count, height * tile.columns), torch.float32)
    gpu.launch(
        _gemm,
        (*grid, splits),
        *(x, *x.stride()[:2], x_scales, 0 if x_scales is None else x_scales.stride(0)),
        *(y, *y.stride()[:2], tiles, order, entry_of, rows, row_tiles, partials, gpu.counters),
        *weights_of(stack),
        stack.bias,
        **format_of(stack, tile.depth),
        OPERAND=TYPES.get(stack.operand),
        WIDENED=TYPES[widened_type(stack)],
        ACTIVATION=epilogue and epilogue.activation,
        GATE_HALF=epilogue.gate_half if epilogue and y.shape[2] < stack.outputs else None,
        LIMIT=epilogue.limit if epilogue and not isinf(epilogue.limit) else None,
        EVEN=stack.inputs % tile.depth == 0,
        PAIRS=per_row,
        ROWS=height,
        COLUMNS=tile.columns,
        SWAPPED=tile.swapped,
        **tile.options,
    )


def _splits(gpu: Gpu, tile: Tile, programs: int, inputs: int) -> int:
    """Among how many programs the inputs of each tile are divided, so as to fill the GPU."""
    if gpu.batch_invariant or not 0 < programs <= COUNTERS:
        return 1
    wanted = tile.programs * gpu.processors // programs
    return max(min(wanted, MAX_SPLITS.value, inputs // tile.depth // 4), 1)


@triton.jit
def _prefetch(rows: tl.tensor, first: tl.tensor, width: tl.tensor) -> None:
    """Starts to bring some of each row into the L2 cache, while the last kernel still runs."""
    if not INTERPRETED and cuda_capability_geq(9):
        line: tl.constexpr = 128 * 8 // rows.dtype.element_ty.primitive_bitwidth
        at = rows + tl.minimum(first + tl.arange(0, PREFETCHED_LINES)[None, :] * line, width - 1)
        asm: tl.constexpr = "prefetch.global.L2 [$1]; // $0"
        tl.inline_asm_elementwise(asm, "=r,l", [at], tl.int32, is_pure=False, pack=1)


@triton.jit
def _multiply(x: tl.tensor, w: tl.tensor, sums: tl.tensor, SWAPPED: tl.constexpr) -> tl.tensor:
    return dot(w, tl.trans(x), sums) if SWAPPED else dot(x, tl.trans(w), sums)


@triton.jit
def _add_splits(sums: tl.tensor, partials: tl.tensor, counters: tl.tensor) -> tuple[tl.tensor, ...]:
    """The program that finishes last adds up a tile's splits, in order. It says if it is that."""
    number, splits = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(2)
    cell = (
        tl.arange(0, sums.shape[0])[:, None] * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    )
    size: tl.constexpr = sums.shape[0] * sums.shape[1]
    partials += number * splits * size
    tl.store(partials + tl.program_id(2) * size + cell, sums)
    tl.debug_barrier()
    is_last = tl.atomic_add(counters + number, 1) == splits - 1
    if is_last:
        tl.store(counters + number, 0)
        sums = tl.zeros_like(sums)
        for split in tl.static_range(MAX_SPLITS):
            at, mask = partials + split * size + cell, cell * 0 + split < splits
            sums += tl.load(at, mask=mask, other=0.0, cache_modifier=".cg")
    return sums, is_last


@triton.jit(do_not_specialize=["scales_run", "rows", "row_tiles", "groups", "supers"])
def _gemm(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    x_scales: tl.tensor,
    scales_run: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_head: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    entry_of: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    offsets: tl.tensor,
    super_scales: tl.tensor,
    super_offsets: tl.tensor,
    group_of: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    supers: tl.tensor,
    bias: tl.tensor,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    SCALE_ZERO: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
    WIDENED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATE_HALF: tl.constexpr,
    LIMIT: tl.constexpr,
    EVEN: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    GATED: tl.constexpr = GATE_HALF is not None
    in_block = SWIZZLE * tl.cdiv(outputs, COLUMNS)
    block, within = tl.program_id(0) // in_block * SWIZZLE, tl.program_id(0) % in_block
    height = tl.minimum(row_tiles - block, SWIZZLE)
    tile, first_column = block + within % height, within // height * COLUMNS
    head, line = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS)
    # Spare rows and columns repeat real ones, so that reading them needs no mask.
    column = tl.minimum(first_column + tl.arange(0, COLUMNS), outputs - 1)
    if GATED:  # a gate's column is followed by that of its up projection
        column = column // 2 + (column + GATE_HALF) % 2 * (outputs // 2)
    steps = tl.cdiv(inputs, DEPTH)
    first_step = steps * tl.program_id(2) // tl.num_programs(2)
    last_step = steps * (tl.program_id(2) + 1) // tl.num_programs(2)
    if tiles is None:
        if ROWS <= 64:
            own = codes + (head * outputs + column)[:, None] * width
            _prefetch(own, first_step * (DEPTH * BITS // 8 if BITS < 8 else DEPTH), width)
        await_inputs()
        entry, count = head, rows - tile * ROWS
        pair = tile.to(tl.int64) * ROWS + tl.minimum(line, count - 1)
    else:
        await_inputs()
        count = tl.load(tiles + 3 * tile + 2)
        if count <= 0:
            return
        entry = tl.load(entry_of + tl.load(tiles + 3 * tile)).to(tl.int64)
        if entry < 0:
            return
        places = tl.load(tiles + 3 * tile + 1) + tl.minimum(line, count - 1)
        pair = tl.load(order + places).to(tl.int64)
    source, output = pair // PAIRS, entry * outputs + column
    x_rows, weight_rows = (
        x + source[:, None] * x_row + head * x_head,
        codes + output[:, None] * width,
    )
    first_block = entry * tl.cdiv(outputs, BLOCK_ROWS)
    scale_rows = first_block + column // BLOCK_ROWS
    if group_of is not None:
        group_of += entry * inputs

    sums = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), tl.float32)
    for step in range(first_step, last_step):
        first = step * DEPTH
        k = first + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x_rows + k, mask=(k < inputs) | EVEN, other=0.0)
        if x_scales is not None:
            b = tl.load(weight_rows + k, mask=(k < inputs) | EVEN, other=0.0)
            a_scale = tl.load(x_scales + step * scales_run + source * tl.num_programs(1) + head)
            if BLOCK_ROWS % COLUMNS == 0 and not GATED:  # the tile has one scale
                own_block = first_block + first_column // BLOCK_ROWS
                a_scale *= read_factors(
                    scales, own_block, first // GROUP, groups, SCALE, SCALE_BITS
                )
                scale = a_scale[None, :] if SWAPPED else a_scale[:, None]
            else:
                b_scale = read_factors(
                    scales, scale_rows, first // GROUP, groups, SCALE, SCALE_BITS
                )
                if SWAPPED:
                    scale = b_scale[:, None] * a_scale[None, :]
                else:
                    scale = a_scale[:, None] * b_scale[None, :]
            sums += (tl.dot(b, tl.trans(a)) if SWAPPED else tl.dot(a, tl.trans(b))) * scale
        else:
            b = read_levels(weight_rows, levels, first, width, CODE, BITS, DEPTH, EVEN, WIDENED)
            b = dequantize(
                b, scale_rows[:, None], first,
                scales, zeros, offsets, super_scales, super_offsets, group_of,
                inputs, groups, supers,
                ZERO, GROUP, SCALE, SCALE_BITS, SCALE_ZERO, SUPER_SIZE, SUPER_SCALE, RUN,
            )  # fmt: skip
            if OPERAND == tl.float32 and a.dtype == tl.bfloat16 and CODE == "float":
                # Any float is the sum of three bfloat16s, whose products with another are exact.
                for _ in tl.static_range(1 if b.dtype == tl.bfloat16 else 3):
                    part = as_type(b, tl.bfloat16)
                    sums = _multiply(a, part, sums, SWAPPED)
                    b = b.to(tl.float32) - part.to(tl.float32)
            else:
                sums = _multiply(as_type(a, OPERAND), as_type(b, OPERAND), sums, SWAPPED)
    if partials is not None:  # noqa: SIM102 (one is known as it compiles, and the other is not)
        if tl.num_programs(2) > 1:
            sums, is_last = _add_splits(sums, partials, counters)
            count = tl.where(is_last, count, 0)
    if SWAPPED:
        sums = tl.trans(sums)
    if bias is not None:
        sums += tl.load(bias + output).to(tl.float32)[None, :]
    if GATED:
        sums, up = tl.split(tl.reshape(sums, (ROWS, COLUMNS // 2, 2)))
        sums = activated(sums, up, ACTIVATION, LIMIT)
    elif ACTIVATION is not None:
        sums = activated(sums, None, ACTIVATION, LIMIT)
    kept = first_column // COLUMNS * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    at = y + pair[:, None] * y_row + head * y_head + kept
    store_as(at, sums, (line < count)[:, None] & (kept * (1 + GATED) < outputs))
