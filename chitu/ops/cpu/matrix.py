"""Packs weights into panels, as csrc/formats/ reads them."""

from functools import cache
from math import prod
from threading import Lock

import torch
from torch import Tensor

from chitu.ops.cpu.native import Native, address, native_dtype
from chitu.ops.device import untouched_zeros
from chitu.ops.encoding import Encoded, Encoding, Split

PANEL = 32  # outputs that lie side by side
CHUNK = 32  # inputs are padded to a multiple of this
SLAB_BYTES = 256 << 20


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
    """Every part of an encoding as [panels, elements of a row, PANEL], at its own size."""

    def __init__(
        self,
        native: Native,
        slabs: SlabAllocator,
        shape: tuple[int, int],
        encoding: Encoding,
        coarsest: torch.dtype,
        bias: Tensor | None,
    ) -> None:
        self.outputs, self.inputs = shape
        self._native, self._encoding, self._bias = native, encoding, bias
        if coarsest == torch.int8 and encoding != Encoding("int8", CHUNK, torch.bfloat16):
            coarsest = torch.bfloat16  # the int8 tile reads nothing else

        def allocate(row_bytes: int, unit: torch.dtype) -> Tensor:
            panels = -(-self.outputs // PANEL)
            return slabs.zeros((panels, -(-row_bytes // unit.itemsize), PANEL), unit)

        # Packed bits, and pairs of bfloat16, stay together in words of 32 bits.
        code_unit = torch.int16 if encoding.code == "float16" else torch.int32
        self._panels = {"codes": allocate(_depth(self.inputs) * encoding.bits // 8, code_unit)}
        for name, row in encoding.empty(1, self.inputs)._asdict().items():
            if row is not None and name != "codes":
                packed = row.dtype == torch.uint8 and name != "zeros"
                self._panels[name] = allocate(row.nbytes, torch.int32 if packed else row.dtype)
        scales = self._scales() if encoding.low_bit else native.Scales()
        codes = self._panels["codes"]
        self.handle = _handle(
            native, codes, encoding.code, encoding.bits, shape, coarsest, bias, scales
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        assert first % PANEL == 0
        within = slice(first // PANEL, -(-(first + len(rows.codes)) // PANEL))
        for name, panels in self._panels.items():
            part = getattr(rows, name)
            assert part.dtype == panels.dtype or name == "codes" or part.dtype == torch.uint8
            _write(panels[within], part)
        if (bits := self._encoding.bits) < 8:
            codes = self._panels["codes"][within]
            self._native.split_into_planes(address(codes), codes.numel() // (bits * PANEL), bits)

    def write_blocks(self, first: int, blocks: Tensor, split: Split) -> None:
        self.write_rows(first, split(blocks))

    def _scales(self) -> Native:
        native, encoding, panels = self._native, self._encoding, self._panels
        self._tables = group_of, run, levels = _tables(encoding, self.inputs)  # kept alive
        return native.Scales(
            data=address(panels["scales"]),
            offsets=address(panels.get("offsets")),
            dtype=native_dtype(native, encoding.scale_dtype),
            bits=encoding.scale_bits,
            scale_zero=encoding.scale_zero,
            groups=encoding.groups(self.inputs),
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
    ) -> None:
        self.outputs, self.inputs = shape
        self._native, self._slabs, self._bias = native, slabs, bias
        size = (-(-self.outputs // PANEL), native.compressed_bytes(_depth(self.inputs)))
        self._panels = slabs.zeros(size, torch.uint8)
        self._spills: list[Tensor] = []  # the panels point into them
        self.handle = _handle(
            native, self._panels, "compressed", 12, shape, coarsest, bias, native.Scales()
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        count, depth = -(-len(rows.codes) // PANEL), _depth(self.inputs)
        panels = self._panels[first // PANEL :][:count]
        assert first % PANEL == 0 and len(panels) == count and rows.codes.dtype == torch.bfloat16
        plain = torch.empty((count, depth // 2, PANEL), dtype=torch.int32)
        _write(plain, rows.codes)
        room = torch.empty(plain.numel(), dtype=torch.uint8)  # 4 bits for each weight
        used = self._native.compress_panels(
            address(plain), count, depth, address(panels), address(room)
        )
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
    )


def _depth(inputs: int) -> int:
    return -(-inputs // CHUNK) * CHUNK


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
