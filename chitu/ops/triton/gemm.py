"""The one matrix product: any number format, for a projection, for heads or for experts."""

from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from chitu.ops.encoding import E2M1, INTEGERS
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.weights import StackedWeights
from chitu.ops.triton.numbers import TYPES, as_type, dot, from_fp8, put
from chitu.ops.triton.pointwise import to_fp8_runs
from chitu.ops.triton.tiles import EXACT, Tile, tile_for

BAND = tl.constexpr(8)  # tiles of rows that pass over the weights together, to share the L2 cache


class Grouping(NamedTuple):
    """Rows sorted by entry. y has a row for each slot, and x one for every `slots` of them."""

    tiles: Tensor  # int32 [tiles, its expert and its first place in `order` and its rows]
    order: Tensor  # int32: slots
    entry_of: Tensor  # int32 [experts]; -1 for one of another bank
    slots: int
    height: int  # of a tile


def product_tile(card: Gpu, bank: StackedWeights, rows: float) -> Tile:
    """For this many rows of each entry."""
    if bank.operand == torch.float32:
        return EXACT
    size = "few" if rows <= 16 else "some" if rows <= 128 else "many"
    if bank.operand != torch.float8_e4m3fn:
        return tile_for(card, size)
    tile = tile_for(card, f"{size} fp8")
    return tile._replace(depth=_run(bank, tile.depth))  # as a scale comes after each dot product


def multiply(
    card: Gpu,
    x: Tensor,
    bank: StackedWeights,
    y: Tensor,
    tile: Tile,
    grouping: Grouping | None = None,
) -> None:
    """x and y are [rows, width], or have a head for each of the bank's entries."""
    x_scales = None
    if bank.operand == torch.float8_e4m3fn:
        x, x_scales = to_fp8_runs(card, x.flatten(0, -2), tile.depth)
        x = x.view(*y.shape[:2], -1) if y.dim() == 3 else x
    x, y = (each if each.dim() == 3 else each[:, None] for each in (x, y))
    tiles, order, entry_of, slots, height = grouping or (None, None, None, 1, tile.rows)
    row_tiles = triton.cdiv(len(x), height) if tiles is None else len(tiles)
    grid = (row_tiles * triton.cdiv(bank.outputs, tile.columns), x.shape[1])
    card.launch(
        _multiply,
        grid,
        *(x, *x.stride()[:2], x_scales, y, *y.stride()[:2]),
        *(tiles, order, entry_of, len(x), row_tiles),
        *_weights_of(bank),
        bank.bias,
        **_format_of(bank, tile.depth),
        OPERAND=TYPES.get(bank.operand),
        SLOTS=slots,
        ROWS=height,
        COLUMNS=tile.columns,
        **tile.options,
    )


def embed(
    card: Gpu, tokens: Tensor, table: StackedWeights, scale: float, first: int, y: Tensor
) -> None:
    rows, depth = 8, 256
    grid = (triton.cdiv(len(y), rows), triton.cdiv(table.inputs, depth))
    weights = _weights_of(table, as_bytes=True)
    arguments = (tokens, first, scale, y, len(y), *weights)
    card.launch(_embed, grid, *arguments, **_format_of(table, depth), ROWS=rows)


def _run(bank: StackedWeights, depth: int) -> int:
    """Adjacent inputs, of a tile this deep, that share a scale."""
    if bank.encoding.scattered:
        return 1
    return gcd(bank.encoding.group_size, depth) if bank.encoding.groups(bank.inputs) > 1 else depth


def _weights_of(bank: StackedWeights, *, as_bytes: bool = False) -> tuple[Any, ...]:
    """Sizes are not constants, so that one compilation serves every matrix of a format."""
    codes, scales, zeros = bank.parts
    if bank.operand == torch.float8_e4m3fn and not as_bytes:
        codes = codes.view(bank.operand)
    sizes = (bank.outputs, bank.inputs, codes.shape[2], bank.encoding.groups(bank.inputs))
    return codes, scales, zeros, bank.group_of, bank.levels, *sizes


def _format_of(bank: StackedWeights, depth: int) -> dict[str, Any]:
    encoding = bank.encoding
    code = {INTEGERS: "uint4", E2M1: "e2m1"}.get(encoding.levels, encoding.code)
    return {
        "CODE": code if encoding.low_bit else "float",
        "GROUP": encoding.group_size or 1,
        "RUN": _run(bank, depth),
        "DEPTH": depth,
    }


@triton.jit
def _levels(
    rows: tl.tensor,
    levels: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Of some rows of codes, for the inputs from `first` on. Those past the end are finite."""
    if CODE == "uint4" or CODE == "e2m1" or CODE == "nibble":
        byte = first // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(rows + byte, mask=byte < width, other=0)
        stored = tl.interleave(pairs & 15, pairs >> 4)
    else:
        k = first + tl.arange(0, DEPTH)[None, :]
        stored = tl.load(rows + k, mask=k < width, other=0)
    if CODE == "int8":
        values = stored.to(tl.float32) - 128.0
    elif CODE == "float8_e4m3fn":
        values = from_fp8(stored).to(tl.float32)
    elif CODE == "e2m1":  # the bits of a float16 that is 2^14 times smaller
        bits = stored.to(tl.uint16)
        halves = (((bits & 7) << 9) | ((bits & 8) << 12)).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 16384.0
    elif CODE == "nibble":
        values = tl.load(levels + stored.to(tl.int32))
    elif CODE == "uint4":
        values = stored.to(tl.float32)
    else:
        values = stored
    return values


@triton.jit
def _scaled(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_of: tl.tensor,
    first_group: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """The weights, from their levels. `first_group` is where each row's scales and zeros start."""
    if scales is not None:
        ROWS: tl.constexpr = values.shape[0]
        DEPTH: tl.constexpr = values.shape[1]
        k = tl.minimum(first + tl.arange(0, DEPTH // RUN) * RUN, inputs - 1)
        at = first_group + (k // GROUP if group_of is None else tl.load(group_of + k))[None, :]
        runs = tl.reshape(values, (ROWS, DEPTH // RUN, RUN))
        if zeros is not None:
            runs -= tl.load(zeros + at).to(tl.float32)[:, :, None]
        values = tl.reshape(runs * tl.load(scales + at).to(tl.float32)[:, :, None], (ROWS, DEPTH))
    return values


@triton.jit(do_not_specialize=["rows", "row_tiles", "groups"])
def _multiply(
    x: tl.tensor,
    x_row: tl.tensor,
    x_head: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    y_head: tl.tensor,
    tiles: tl.tensor,
    order: tl.tensor,
    entry_of: tl.tensor,
    rows: tl.tensor,
    row_tiles: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_of: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERAND: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    in_band = BAND * tl.cdiv(outputs, COLUMNS)
    band, within = tl.program_id(0) // in_band * BAND, tl.program_id(0) % in_band
    height = tl.minimum(row_tiles - band, BAND)
    tile, column = band + within % height, within // height * COLUMNS + tl.arange(0, COLUMNS)
    head, line = tl.program_id(1).to(tl.int64), tl.arange(0, ROWS)
    # Spare rows and columns repeat real ones, so that reading them needs no mask.
    if tiles is None:
        entry, count = head, rows - tile * ROWS
        slot = tile.to(tl.int64) * ROWS + tl.minimum(line, count - 1)
    else:
        count = tl.load(tiles + 3 * tile + 2)
        if count <= 0:
            return
        entry = tl.load(entry_of + tl.load(tiles + 3 * tile)).to(tl.int64)
        if entry < 0:
            return
        places = tl.load(tiles + 3 * tile + 1) + tl.minimum(line, count - 1)
        slot = tl.load(order + places).to(tl.int64)
    source, output = slot // SLOTS, entry * outputs + tl.minimum(column, outputs - 1)
    x_rows, weight_rows = (
        x + source[:, None] * x_row + head * x_head,
        codes + output[:, None] * width,
    )
    if group_of is not None:
        group_of += entry * inputs

    sums, steps = tl.zeros((ROWS, COLUMNS), tl.float32), tl.cdiv(inputs, DEPTH)
    for step in range(steps):
        first = step * DEPTH
        k = first + tl.arange(0, DEPTH)[None, :]
        a = tl.load(x_rows + k, mask=k < inputs, other=0.0)
        if x_scales is not None:
            b = tl.load(weight_rows + k, mask=k < inputs, other=0.0)
            a_scale = tl.load(x_scales + (source * tl.num_programs(1) + head) * steps + step)
            b_scale = tl.load(scales + output * groups + first // GROUP).to(tl.float32)
            sums += tl.dot(a, tl.trans(b)) * a_scale[:, None] * b_scale[None, :]
        else:
            b = _levels(weight_rows, levels, first, width, CODE, DEPTH)
            first_group = output[:, None] * groups
            b = _scaled(b, scales, zeros, group_of, first_group, first, inputs, GROUP, RUN)
            sums = dot(as_type(a, OPERAND), tl.trans(as_type(b, OPERAND)), sums)
    if bias is not None:
        sums += tl.load(bias + output).to(tl.float32)[None, :]
    at = y + slot[:, None] * y_row + head * y_head + column[None, :]
    put(at, sums, (line < count)[:, None] & (column < outputs)[None, :])


@triton.jit(do_not_specialize=["first_token", "rows"])
def _embed(
    tokens: tl.tensor,
    first_token: tl.tensor,
    scale: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_of: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    CODE: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    line = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    entry = tl.load(tokens + line, mask=line < rows, other=0).to(tl.int64) - first_token
    here, first = (entry >= 0) & (entry < outputs), tl.program_id(1) * DEPTH
    entry = tl.where(here, entry, 0)
    values = _levels(codes + entry * width, levels, first, width, CODE, DEPTH)
    values = _scaled(values, scales, zeros, group_of, entry * groups, first, inputs, GROUP, RUN)
    k = first + tl.arange(0, DEPTH)[None, :]
    found = tl.where(here, values.to(tl.float32) * scale, 0.0)
    put(y + line * inputs + k, found, (line < rows) & (k < inputs))
