"""Packs weights into panels, as csrc/formats/ reads them."""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from math import prod
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.cpu.builds import CHUNK, PANEL, Native
from chitu.ops.cpu.native import address, native_dtype
from chitu.ops.device import untouched_zeros
from chitu.ops.encoding import INTEGERS, Encoded, Encoding, Split, pack_bits, unpack_bits

SLAB_BYTES = 256 << 20
# The codes that the integer tile reads, and the fewest inputs that it sums before it scales them.
_INTEGER_RUNS = {"uint2": 16, "uint3": 16, "nibble": 16, "uint5": 32, "uint6": 16, "int8": 32}


class SlabAllocator:
    """Lays matrices end to end, so that small ones are on huge pages too."""

    def __init__(self) -> None:
        self._left, self._lock = torch.empty(0, dtype=torch.uint8), Lock()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._left):
                self._left = untouched_zeros((max(size, SLAB_BYTES),), torch.uint8)
            taken, self._left = self._left[:size], self._left[-(-size // 64) * 64 :]
        return taken.view(dtype).view(shape)


class PackedMatrix:
    """Every part of an encoding as [panels, elements of a row, PANEL], at its own size.

    Scattered groups are sorted into runs if they can be. The kernels then sort their inputs alike.
    """

    def __init__(
        self,
        native: Native,
        slabs: SlabAllocator,
        shape: tuple[int, int],
        encoding: Encoding,
        coarsest: torch.dtype,
        bias: Tensor | None,
        *,
        integers_on_amx: bool,
    ) -> None:
        self.outputs, self.inputs = shape
        scattered, encoding = encoding.scattered, encoding.sorted_by_group()
        self._order = None if encoding.scattered == scattered else _order(scattered)
        self._native, self._encoding, self._bias = native, encoding, bias
        self._panels = _allocate(slabs.zeros, shape, encoding)
        self._parts = [
            native.PanelPart(
                data=address(p),
                panel_stride=p.stride(0) * p.element_size(),
                elements=p.shape[1],
                element_bytes=p.element_size(),
            )
            for p in self._panels.values()
        ]
        scales = self._scales() if encoding.low_bit else native.Scales()
        levels = native.ByteLevels()
        if coarsest == torch.int8 and (found := _byte_levels(encoding, self.inputs)):
            table, zero, step = found
            levels = native.ByteLevels(
                table=address(table), zero=zero, step=step, on_amx=integers_on_amx
            )
        elif coarsest == torch.int8:
            coarsest = torch.bfloat16
        codes = self._panels["codes"]
        self.handle = _handle(
            native, codes, encoding.code, encoding.bits, shape, coarsest, bias, scales, levels
        )
        if self._order is not None:
            native.set_order(self.handle, address(self._order))

    def write_rows(self, first: int, rows: Encoded) -> None:
        assert first % PANEL == 0
        within = slice(first // PANEL, -(-(first + len(rows.codes)) // PANEL))
        panels = {name: part[within] for name, part in self._panels.items()}
        bits = self._encoding.bits
        if self._order is not None:
            codes = unpack_bits(rows.codes, bits, self.inputs).numpy()
            codes = codes.take(self._order[: self.inputs].numpy(), axis=1)
            rows = rows._replace(codes=pack_bits(torch.from_numpy(codes), bits))
        _write_parts(self._native, panels, bits, rows)

    def write_blocks(self, first: int, blocks: Tensor, split: Split) -> None:
        if self._order is not None:
            self.write_rows(first, split(blocks))
            return
        rows, size = blocks.shape
        assert first % PANEL == 0 and first + rows <= self.outputs
        assert blocks.dtype == torch.uint8 and blocks.stride(1) == 1
        moves = _trace(self._native, split, self._encoding, self.inputs, size)
        source = (address(blocks), blocks.stride(0), rows, size)
        self._native.repack(*source, address(moves), self._parts, first // PANEL)

    def _scales(self) -> Native:
        native, encoding, panels = self._native, self._encoding, self._panels
        self._tables = group_of, run, levels = _tables(encoding, self.inputs)  # kept alive
        return native.Scales(
            data=address(panels["scales"]),
            offsets=address(panels.get("offsets")),
            dtype=native_dtype(native, encoding.scale_dtype),
            bits=encoding.scale_bits,
            scale_zero=encoding.scale_zero,
            group_size=0 if encoding.scattered else encoding.group_size,
            zeros=address(panels.get("zeros")),
            zero=encoding.zero,
            super_scales=address(panels.get("super_scales")),
            super_offsets=address(panels.get("super_offsets")),
            super_dtype=native_dtype(native, encoding.super_dtype),
            super_groups=encoding.super_size // encoding.group_size,
            group_of=address(group_of),
            run=run,
            levels=address(levels),
        )


class CompressedMatrix:
    """bfloat16 in 12 bits."""

    def __init__(
        self,
        native: Native,
        slabs: SlabAllocator,
        shape: tuple[int, int],
        coarsest: torch.dtype,
        bias: Tensor | None,
        panels: Tensor | None = None,
    ) -> None:
        self.outputs, self.inputs = shape
        self._native, self._slabs, self._bias = native, slabs, bias
        size = (-(-self.outputs // PANEL), native.compressed_bytes(_depth(self.inputs)))
        self._panels = slabs.zeros(size, torch.uint8) if panels is None else panels.view(size)
        self._spills: list[Tensor] = []  # the panels point into them
        nothing = (native.Scales(), native.ByteLevels())
        self.handle = _handle(
            native, self._panels, "compressed", 12, shape, coarsest, bias, *nothing
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        count, depth = -(-len(rows.codes) // PANEL), _depth(self.inputs)
        panels = self._panels[first // PANEL :][:count]
        assert first % PANEL == 0 and len(panels) == count and rows.codes.dtype == torch.bfloat16
        codes = rows.codes if rows.codes.stride(1) == 1 else rows.codes.contiguous()
        assert codes.shape[1] == self.inputs
        source = (address(codes), codes.stride(0) * codes.element_size(), *codes.shape)
        room = torch.empty(count * depth * PANEL // 2, dtype=torch.uint8)  # 4 bits for each weight
        used = self._native.compress_rows(*source, address(panels), address(room))
        self._spills.append(spill := self._slabs.zeros((used,), torch.uint8).copy_(room[:used]))
        self._native.attach_spill(address(panels), count, depth, address(spill))

    def write_blocks(self, first: int, blocks: Tensor, split: Split) -> None:
        self.write_rows(first, split(blocks))


NativeMatrix = PackedMatrix | CompressedMatrix


def _handle(
    native: Native,
    panels: Tensor,
    code: str,
    bits: int,
    shape: tuple[int, int],
    coarsest: torch.dtype,
    bias: Tensor | None,
    scales: Native,
    byte_levels: Native,
) -> Native:
    assert bias is None or (bias.dtype, bias.shape) == (torch.float32, shape[:1])
    return native.Matrix(
        data=address(panels),
        panel_stride=panels.stride(0) * panels.element_size(),
        dtype=native_dtype(native, code),
        bits=bits,
        outputs=shape[0],
        inputs=shape[1],
        bias=address(bias),
        coarsest=native_dtype(native, coarsest),
        scales=scales,
        byte_levels=byte_levels,
    )


def _depth(inputs: int) -> int:
    return -(-inputs // CHUNK) * CHUNK


def _allocate(
    zeros: Callable[..., Tensor], shape: tuple[int, int], encoding: Encoding
) -> dict[str, Tensor]:
    """Panels for each field of `Encoded` that the encoding has. A panel's parts lie together."""
    parts: dict[str, tuple[int, torch.dtype]] = {}  # the bytes of a row, and its unit
    # Packed bits, and pairs of bfloat16, stay together in words of 32 bits.
    for name, row in encoding.empty(1, shape[1])._asdict().items():
        if row is not None and name != "codes":
            packed = row.dtype == torch.uint8 and name != "zeros"
            parts[name] = row.nbytes, torch.int32 if packed else row.dtype
    code_unit = torch.int16 if encoding.code == "float16" else torch.int32
    parts["codes"] = _depth(shape[1]) * encoding.bits // 8, code_unit
    sizes = [-(-size // unit.itemsize) * unit.itemsize * PANEL for size, unit in parts.values()]
    starts = [0, *accumulate(size + -size % 64 for size in sizes)]
    memory = zeros((-(-shape[0] // PANEL), starts[-1]), dtype=torch.uint8)
    return {
        name: memory[:, start : start + size].view(unit).unflatten(1, (-1, PANEL))
        for (name, (_, unit)), start, size in zip(parts.items(), starts, sizes, strict=False)
    }


def _write_parts(native: Native, parts: dict[str, Tensor], bits: int, rows: Encoded) -> None:
    for name, panels in parts.items():
        part = getattr(rows, name)
        assert part.dtype == panels.dtype or name == "codes" or part.dtype == torch.uint8
        _write(panels, part)
    if bits < 8:
        codes = parts["codes"]
        chunks = codes.shape[1] // bits
        native.split_into_planes(address(codes), len(codes), codes.stride(0), chunks, bits)


def _write(panels: Tensor, rows: Tensor) -> None:
    """Each of these rows becomes a column."""
    flat = rows.contiguous().as_strided([rows.numel()], [1])
    rows = flat.view(torch.uint8).view(len(rows), -1)
    padding = (0, panels.shape[1] * panels.element_size() - rows.shape[1], 0, -len(rows) % PANEL)
    if any(padding):
        rows = torch.nn.functional.pad(rows, padding)
    panels.copy_(rows.view(panels.dtype).unflatten(0, (-1, PANEL)).transpose(1, 2))


@cache  # matrices of one encoding and width share these
def _tables(encoding: Encoding, inputs: int) -> tuple[Tensor, int, Tensor]:
    """The group of each input, how many aligned inputs are always in one group, and the levels."""
    group_of = encoding.group_of(inputs).int()
    group_of = torch.cat([group_of, group_of[-1].repeat(-inputs % CHUNK)])
    runs = (group_of.view(-1, run) for run in (CHUNK, CHUNK // 2, 1))
    run = next(each.shape[1] for each in runs if (each == each[:, :1]).all())
    return group_of, run, torch.tensor(encoding.levels)


@cache  # matrices share a packing of their inputs only if they have the very same tensor
def _order(groups: tuple[int, ...]) -> Tensor:
    """The inputs by group, and then the padding."""
    inputs = torch.tensor(groups).argsort(stable=True)
    return torch.cat([inputs, torch.arange(len(groups), _depth(len(groups)))]).int()


def has_integer_tile(encoding: Encoding, inputs: int) -> bool:
    return _byte_levels(encoding.sorted_by_group(), inputs) is not None


@cache
def _byte_levels(encoding: Encoding, inputs: int) -> tuple[Tensor | None, int, float] | None:
    """The fields of a ByteLevels, if one of the kinds in csrc/formats/byte_codes.h suits."""
    needed = _INTEGER_RUNS.get(encoding.code)
    if not needed or (run := _tables(encoding, inputs)[1]) < needed:
        return None
    if encoding.code != "nibble" or (encoding.levels == INTEGERS and run == CHUNK):
        return None, encoding.zero + 128 * (encoding.code == "int8"), 1.0
    for parts in (1, 2):  # of a unit: E2M1 has halves
        table = (torch.tensor(encoding.levels) - encoding.zero) * parts
        if not table.equal(table.round()):
            continue
        zero = max(-int(table.min()), 0)
        if zero < 32 and table.max() + zero < 32:
            return (table + zero).to(torch.uint8), zero, 1 / parts
        if run == CHUNK and zero <= 128 and table.max() < 128:
            return (table + 128).to(torch.uint8), 128, 1 / parts
    return None


@cache
def _trace(native: Native, split: Split, encoding: Encoding, inputs: int, size: int) -> Tensor:
    """The BitMoves that take a row of `size` bytes to where `split` and `write_rows` would.

    One panel shows them all. Its first row is zeros, its second ones, and in the others each bit
    spells out its own number.
    """
    digits = np.arange((8 * size).bit_length(), dtype=np.int32)[:, None]
    numbers = np.arange(8 * size, dtype=np.int32)
    probes = np.vstack([0 * numbers, 0 * numbers + 1, numbers >> digits & 1])
    blocks = torch.from_numpy(np.packbits(probes, axis=1, bitorder="little"))
    parts = _allocate(torch.zeros, (PANEL, inputs), encoding)
    _write_parts(native, parts, encoding.bits, split(blocks))
    moves = [_moves_to(part[0].T[: len(probes)], digits) for part in parts.values()]
    return torch.from_numpy(np.concatenate(moves))


def _moves_to(probed: Tensor, digits: NDArray[np.int32]) -> NDArray[np.uint32]:
    """For one part, given as [probes, elements]. Bits that go together share a move."""
    as_bytes = probed.flatten().view(torch.uint8).view(len(probed), -1)
    bits = np.unpackbits(as_bytes.numpy(), axis=1, bitorder="little")
    flipped, moved = bits[0], bits[0] ^ bits[1]
    source = ((bits[2:] ^ flipped) << digits).sum(0)
    element, place = np.divmod(np.arange(len(source)), 8 * probed.element_size())
    keys = element << 32 | source // 32 << 5 | (source - place) % 32 * moved
    keys, move_of = np.unique(keys, return_inverse=True)
    mask, flips = (np.bincount(move_of, each * 2.0**place) for each in (moved, flipped))
    is_last = np.diff(keys >> 32, append=-1) != 0
    return np.stack([keys % 2**32 // 32, keys % 32, mask, flips, is_last], 1).astype(np.uint32)
