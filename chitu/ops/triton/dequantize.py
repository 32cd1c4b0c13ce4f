"""Turns packed weights into floats a tile at a time, for the GEMM and for embedding tables."""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.encoding import E2M1, INTEGERS
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.weights import StackedWeights
from chitu.ops.triton.common import (
    INTERPRETED,
    await_inputs,
    from_fp8,
    store_as,
)


def embed(
    gpu: Gpu, tokens: Tensor | None, table: StackedWeights, scale: float, first: int, y: Tensor
) -> None:
    """Without tokens, y gets every row of every entry."""
    rows, depth = 8, 256
    grid = (triton.cdiv(len(y), rows), triton.cdiv(table.inputs, depth))
    weights = weights_of(table, as_bytes=True)
    arguments = (tokens, first, len(table.parts.codes) * table.outputs, scale, y, len(y), *weights)
    gpu.launch(_embed, grid, *arguments, **format_of(table, depth), ROWS=rows)


def scale_run(stack: StackedWeights, depth: int) -> int:
    """Adjacent inputs, of a tile this deep, that share a scale."""
    if stack.encoding.scattered:
        return 1
    return (
        gcd(stack.encoding.group_size, depth) if stack.encoding.groups(stack.inputs) > 1 else depth
    )


def widened_type(stack: StackedWeights) -> torch.dtype:
    """What 4-bit codes are scaled in: the operand's own type, if only the result is rounded."""
    encoding, operand = stack.encoding, stack.operand
    powers = (encoding.scale_dtype, operand) == (torch.float8_e8m0fnu, torch.bfloat16)
    one_scale = not (encoding.has_offsets or encoding.super_size)
    exact = one_scale and (encoding.scale_dtype == operand or powers)
    computes = operand == torch.float16 or not INTERPRETED  # which can't compute in bfloat16
    return operand if exact and computes and encoding.levels in (INTEGERS, E2M1) else torch.float32


def weights_of(stack: StackedWeights, *, as_bytes: bool = False) -> tuple[Any, ...]:
    """Sizes are not constants, so that one compilation serves every matrix of a format."""
    codes, *others = stack.parts
    if stack.operand == torch.float8_e4m3fn and not as_bytes:
        codes = codes.view(stack.operand)
    factors = (p.view(torch.uint8) if p is not None and p.itemsize == 1 else p for p in others)
    encoding, inputs = stack.encoding, stack.inputs
    sizes = (stack.outputs, inputs, codes.shape[2])
    counts = (encoding.groups(inputs), encoding.super_blocks(inputs))
    return codes, *factors, stack.group_of, stack.levels, *sizes, *counts


def format_of(stack: StackedWeights, depth: int) -> dict[str, Any]:
    encoding = stack.encoding
    code = {INTEGERS: "uint4", E2M1: "e2m1"}.get(encoding.levels, encoding.code)
    return {
        "CODE": code if encoding.low_bit else "float",
        "BITS": encoding.bits,
        "ZERO": encoding.zero,
        "GROUP": encoding.group_size or 1,
        "SCALE": str(encoding.scale_dtype),
        "SCALE_BITS": encoding.scale_bits,
        "SCALE_ZERO": encoding.scale_zero,
        "SUPER_SIZE": encoding.super_size or 1,
        "SUPER_SCALE": str(encoding.super_dtype),
        "BLOCK_ROWS": encoding.block_rows,
        "RUN": scale_run(stack, depth),
        "DEPTH": depth,
    }


@triton.jit
def _unpack(rows: tl.tensor, index: tl.tensor, width: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Integers that lie end to end in rows of `width` bytes. Those past the end are 0."""
    byte = index * BITS // 8
    bits = tl.load(rows + byte, mask=byte < width, other=0).to(tl.int32)
    if 8 % BITS:  # it may go on in the next byte
        bits |= tl.load(rows + byte + 1, mask=byte + 1 < width, other=0).to(tl.int32) << 8
    return (bits >> (index * BITS % 8)) & ((1 << BITS) - 1)


@triton.jit
def read_factors(
    factors: tl.tensor,
    row: tl.tensor,
    index: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Scales or offsets of one level, in float32. A row has `count` of them."""
    if BITS < 8:
        width = tl.cdiv(count * BITS, 8)
        stored = _unpack(factors + row * width, index, width, BITS)
    else:
        stored = tl.load(factors + row * count + index)
    if DTYPE == "torch.float8_e4m3fn":
        values = from_fp8(stored).to(tl.float32)
    elif DTYPE == "torch.float8_e5m2":  # the top half of a float16
        values = (stored.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "torch.float8_e8m0fnu":  # a float32's exponent; 0 is the subnormal 2^-127
        values = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def read_levels(
    rows: tl.tensor,
    levels: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    BITS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """The unscaled values of DEPTH codes of each row, from `first` on. Past the end, finite."""
    if BITS == 4:
        byte = first // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        packed = tl.load(rows + byte, mask=(byte < width) | EVEN, other=0)
        stored = tl.interleave(packed & 15, packed >> 4)
    elif BITS < 8:
        stored = _unpack(rows, first + tl.arange(0, DEPTH)[None, :], width, BITS)
    else:
        k = first + tl.arange(0, DEPTH)[None, :]
        stored = tl.load(rows + k, mask=(k < width) | EVEN, other=0)
    if CODE == "int8":
        values = stored.to(tl.float32) - 128.0
    elif CODE == "float8_e4m3fn":
        values = from_fp8(stored).to(tl.float32)
    elif CODE == "e2m1":  # its bits are those of a much smaller float, and so need no conversion
        bits = stored.to(tl.uint16)
        if TYPE == tl.bfloat16:
            small = (((bits & 7) << 6) | ((bits & 8) << 12)).to(TYPE, bitcast=True)
            values = small * tl.full((), 2.0**126, TYPE)
        else:
            small = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True)
            values = small.to(TYPE) * 2.0**14
    elif TYPE != tl.float32:  # as the last bits of a float whose steps are 1
        base = tl.full((), 128.0 if TYPE == tl.bfloat16 else 1024.0, TYPE)
        values = (stored | base.to(tl.uint16, bitcast=True)).to(TYPE, bitcast=True) - base
    elif CODE == "nibble":
        values = tl.load(levels + stored.to(tl.int32))
    elif BITS < 8:
        values = stored.to(tl.float32)
    else:
        values = stored
    return values


@triton.jit
def dequantize(
    values: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    offsets: tl.tensor,
    super_scales: tl.tensor,
    super_offsets: tl.tensor,
    group_of: tl.tensor,
    inputs: tl.tensor,
    groups: tl.tensor,
    supers: tl.tensor,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    SCALE_BITS: tl.constexpr,
    SCALE_ZERO: tl.constexpr,
    SUPER_SIZE: tl.constexpr,
    SUPER_SCALE: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Levels [rows, depth] become weights, as in `Encoding.decode`. RUN inputs share a group."""
    if scales is not None:
        ROWS: tl.constexpr = values.shape[0]
        DEPTH: tl.constexpr = values.shape[1]
        k = tl.minimum(first + tl.arange(0, DEPTH // RUN) * RUN, inputs - 1)[None, :]
        group = k // GROUP if group_of is None else tl.load(group_of + k)
        runs = tl.reshape(values, (ROWS, DEPTH // RUN, RUN))
        if zeros is not None:
            runs -= tl.load(zeros + row * groups + group).to(values.dtype)[:, :, None]
        if ZERO:
            runs -= ZERO
        scale = read_factors(scales, row, group, groups, SCALE, SCALE_BITS)
        if SCALE_ZERO:
            scale -= SCALE_ZERO
        if super_scales is not None:
            scale *= read_factors(super_scales, row, k // SUPER_SIZE, supers, SUPER_SCALE, 8)
        runs *= scale.to(values.dtype)[:, :, None]
        if offsets is not None:
            offset = read_factors(offsets, row, group, groups, SCALE, SCALE_BITS)
            if super_offsets is not None:
                offset *= read_factors(super_offsets, row, k // SUPER_SIZE, supers, SUPER_SCALE, 8)
            runs += offset[:, :, None]
        values = tl.reshape(runs, (ROWS, DEPTH))
    return values


@triton.jit(do_not_specialize=["first_token", "size", "rows"])
def _embed(
    tokens: tl.tensor,
    first_token: tl.tensor,
    size: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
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
    ROWS: tl.constexpr,
) -> None:
    await_inputs()
    line = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    entry = (
        line if tokens is None else tl.load(tokens + line, mask=line < rows, other=0).to(tl.int64)
    )
    entry -= first_token
    here, first = (entry >= 0) & (entry < size), tl.program_id(1) * DEPTH
    entry = tl.where(here, entry, 0)
    values = read_levels(
        codes + entry * width, levels, first, width, CODE, BITS, DEPTH, False, tl.float32
    )
    scale_rows = entry // outputs * tl.cdiv(outputs, BLOCK_ROWS) + entry % outputs // BLOCK_ROWS
    values = dequantize(
        values, scale_rows, first,
        scales, zeros, offsets, super_scales, super_offsets, group_of,
        inputs, groups, supers,
        ZERO, GROUP, SCALE, SCALE_BITS, SCALE_ZERO, SUPER_SIZE, SUPER_SCALE, RUN,
    )  # fmt: skip
    k = first + tl.arange(0, DEPTH)[None, :]
    found = tl.where(here, values.to(tl.float32) * scale, 0.0)
    store_as(y + line * inputs + k, found, (line < rows) & (k < inputs))
