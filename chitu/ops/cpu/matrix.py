"""Packs weights into panels, as csrc/kernels/matrix.h and compressed.h read them."""

from functools import cache
from math import prod
from threading import Lock

import torch
from torch import Tensor

from chitu.ops.cpu.native import Native, native_dtype
from chitu.ops.device import untouched_zeros
from chitu.ops.encoding import BITS, Encoded, Encoding

PANEL = CHUNK = 32
SLAB = 256 << 20


class Slabs:
    """Lays matrices end to end, so that small ones are on huge pages too."""

    def __init__(self) -> None:
        self._left, self._lock = torch.empty(0, dtype=torch.uint8), Lock()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._left):
                self._left = untouched_zeros((max(size, SLAB),), torch.uint8)
            taken, self._left = self._left[:size], self._left[-(-size // 64) * 64 :]
        return taken.view(dtype).view(shape)


class PackedMatrix:
    def __init__(
        self,
        native: Native,
        slabs: Slabs,
        shape: tuple[int, int],
        encoding: Encoding,
        coarsest: torch.dtype,
        bias: Tensor | None,
    ) -> None:
        self.outputs, self.inputs = shape
        panels, depth = -(-self.outputs // PANEL), -(-self.inputs // CHUNK) * CHUNK
        unit = torch.int16 if encoding.code == "float16" else torch.int32
        units = depth * BITS[encoding.code] // (8 * unit.itemsize)
        groups = encoding.groups(self.inputs)
        by_group = (panels, groups, PANEL)
        self._parts = Encoded(
            slabs.zeros((panels, units, PANEL), unit),
            slabs.zeros(by_group, encoding.scale_dtype) if groups else None,
            slabs.zeros(by_group, torch.uint8) if encoding.has_zeros else None,
        )
        group_of, by_chunk, levels = (
            _tables(encoding, self.inputs) if groups else (None, True, None)
        )
        self._alive = (bias, group_of, levels)
        assert bias is None or (bias.dtype, bias.shape) == (torch.float32, (self.outputs,))
        if coarsest == torch.int8:  # all that the byte tile reads
            assert (encoding.code, encoding.scale_dtype) == ("int8", torch.bfloat16)
            assert encoding.group_size == CHUNK and not encoding.has_zeros

        codes, scales, zeros, offsets, table, values = (
            0 if part is None else part.data_ptr() for part in (*self._parts[:3], *self._alive)
        )
        scale_dtype = native_dtype(native, encoding.scale_dtype)
        self.handle = native.Matrix(
            codes,
            native_dtype(native, encoding.code),
            *shape,
            offsets,
            native_dtype(native, coarsest),
            native.Scales(scales, scale_dtype, zeros, groups, table, by_chunk, values),
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        assert first % PANEL == 0
        for panels, part in zip(self._parts, rows, strict=True):
            if panels is not None and part is not None:
                assert part.dtype == panels.dtype or panels is self._parts.codes
                _write(panels[first // PANEL :], part)


class CompressedMatrix:
    """bfloat16 in 12 bits."""

    def __init__(
        self,
        native: Native,
        slabs: Slabs,
        shape: tuple[int, int],
        coarsest: torch.dtype,
        bias: Tensor | None,
    ) -> None:
        self.outputs, self.inputs = shape
        assert bias is None or (bias.dtype, bias.shape) == (torch.float32, (self.outputs,))
        self._native, self._slabs = native, slabs
        self._depth = -(-self.inputs // CHUNK) * CHUNK
        size = (-(-self.outputs // PANEL), native.compressed_bytes(self._depth))
        self._panels, self._alive = slabs.zeros(size, torch.uint8), [bias]
        self.handle = native.Matrix(
            self._panels.data_ptr(),
            native.DType.compressed,
            *shape,
            0 if bias is None else bias.data_ptr(),
            native_dtype(native, coarsest),
            native.Scales(0, native.DType.float32, 0, 0, 0, True, 0),
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        count = -(-len(rows.codes) // PANEL)
        panels = self._panels[first // PANEL :][:count]
        assert first % PANEL == 0 and len(panels) == count and rows.codes.dtype == torch.bfloat16
        plain = torch.empty((count, self._depth // 2, PANEL), dtype=torch.int32)
        _write(plain, rows.codes)
        room = torch.empty(plain.numel(), dtype=torch.uint8)  # 4 bits for each weight
        used = self._native.compress_panels(
            plain.data_ptr(), count, self._depth, panels.data_ptr(), room.data_ptr()
        )
        self._alive.append(spill := self._slabs.zeros((used,), torch.uint8).copy_(room[:used]))
        self._native.attach_spill(panels.data_ptr(), count, self._depth, spill.data_ptr())


NativeMatrix = PackedMatrix | CompressedMatrix


def _write(panels: Tensor, rows: Tensor) -> None:
    """Each of these rows becomes a column."""
    flat = rows.contiguous().as_strided([rows.numel()], [1])
    rows = flat.view(torch.uint8).view(len(rows), -1)
    padding = (0, panels.shape[1] * panels.element_size() - rows.shape[1], 0, -len(rows) % PANEL)
    if any(padding):
        rows = torch.nn.functional.pad(rows, padding)
    columns = rows.view(panels.dtype).unflatten(0, (-1, PANEL))
    panels[: len(columns)] = columns.transpose(1, 2)


@cache  # matrices of one encoding and width share these
def _tables(encoding: Encoding, inputs: int) -> tuple[Tensor, bool, Tensor]:
    """The group of each input, whether that is the same all through each chunk, and the levels."""
    group_of = encoding.group_of(inputs).int()
    chunks = torch.cat([group_of, group_of[-1].repeat(-inputs % CHUNK)]).view(-1, CHUNK)
    return chunks, bool((chunks == chunks[:, :1]).all()), torch.tensor(encoding.levels)
