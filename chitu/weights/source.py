"""Matrices that have not been read yet, and are cut, converted or quantised as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import gcd
from typing import Protocol

import torch
from torch import Tensor

from chitu.checkpoint.base import Extent
from chitu.config.schema import Quant
from chitu.ops.encoding import E2M1, FLOATS, INTEGERS, Encoded, Encoding, join_nibbles
from chitu.weights.parameters import Shape, VectorParameter
from chitu.weights.tensors import Tensors

# Weights that a thread reads at a time: a CPU packs them in its cache, and a GPU wants few copies.
CPU_PIECE, GPU_PIECE = 1 << 19, 1 << 22
_TINY = 1e-30  # the least scale, so that a group of zeros divides by something

INT8 = Encoding("int8", 32, torch.bfloat16)
INT4 = Encoding("nibble", 32, torch.bfloat16, has_zeros=True, levels=INTEGERS)
FP8 = Encoding("float8_e4m3fn", 128)
MXFP4 = Encoding("nibble", 32, torch.bfloat16, levels=E2M1)
LARGEST_GROUP = FP8.group_size  # and a multiple of the others


@dataclass(frozen=True)
class Source:
    """A matrix that is read a few rows at a time."""

    shape: tuple[int, int]
    encoding: Encoding
    read: Callable[[slice], Encoded]  # these rows, with both ends given
    whole: bool = False  # it is computed in one go, so it should be read in one
    # Where `read` has to touch all that it gives: the same, with the codes of only some inputs.
    read_within: Callable[[slice, range], Encoded] | None = None
    extent: Extent | None = None  # that holds just these weights, as floats

    @classmethod
    def of_floats(
        cls,
        shape: tuple[int, int],
        dtype: torch.dtype,
        read: Callable[[slice], Tensor],
        whole: bool = False,
    ) -> "Source":
        return cls(shape, FLOATS[dtype], lambda rows: Encoded(read(rows).to(dtype)), whole)

    @classmethod
    def stored(
        cls, shape: tuple[int, int], encoding: Encoding, tensors: Tensors, prefix: str
    ) -> "Source":
        """From a tensor for each field of `Encoded`, which is named after it."""
        parts = [
            None if blank is None else tensors.take(prefix + name, blank.shape, [blank.dtype])
            for name, blank in encoding.empty(*shape, device="meta")._asdict().items()
        ]
        return cls(shape, encoding, lambda rows: Encoded._make(p and p.read(rows) for p in parts))

    @property
    def size(self) -> int:
        return self.encoding.size(*self.shape)

    def floats(self, rows: slice) -> Tensor:
        return self.encoding.decode(self.read(rows), self.shape[1])

    def converted(self, dtype: torch.dtype) -> "Source":
        if self.encoding == FLOATS[dtype]:
            return self
        return Source.of_floats(self.shape, dtype, self.floats, self.whole)

    def part(self, rows: range, columns: range) -> "Source":
        if (len(rows), len(columns)) == self.shape:
            return self
        encoding, narrow = self.encoding.narrow(self.shape[1], columns)
        encoding = replace(encoding, block_rows=gcd(encoding.block_rows, rows.start))

        def read(within: slice) -> Encoded:
            within = slice(rows.start + within.start, rows.start + within.stop)
            return narrow((self.read_within or self._read_within)(within, columns))

        return Source((len(rows), len(columns)), encoding, read, self.whole)

    def _read_within(self, rows: slice, columns: range) -> Encoded:
        whole = self.read(rows)  # a view of the file, so far untouched
        return whole._replace(codes=self.encoding.code_columns(whole.codes, columns))

    def pieces(self, weights: int = CPU_PIECE, start: int = 0) -> Iterator[slice]:
        """Runs of rows that have about this many weights, from the row `start` on."""
        rows, inputs = self.shape
        step = rows if self.whole else max(weights // inputs // 32, 1) * 32
        return (slice(first, min(first + step, rows)) for first in range(start, rows, step))


class WeightReader(Protocol):
    """Raises ChituError for a tensor that it lacks, or has in another shape."""

    def vector(self, vector: VectorParameter) -> Tensor: ...

    def matrix(self, name: str, shape: Shape) -> Source: ...


def quantized(
    source: Source, quant: Quant, group_size: int | None = None, like: Encoding | None = None
) -> Source:
    """Rounds each weight to the nearest level of a low-bit format.

    `like` is that format with its scales in another type.
    "int4" is AWQ's and GPTQ's form here. The setting quant=int4 does better: see int4.py.
    """
    encoding, round_groups = FORMATS[quant]
    encoding = like or encoding
    if group_size:
        encoding = replace(encoding, group_size=group_size)
    inputs, size = source.shape[1], encoding.group_size

    def read(rows: slice) -> Encoded:
        codes, scales, zeros = round_groups(in_groups(source.floats(rows), size))
        codes = codes.flatten(1)[:, :inputs]
        return Encoded(
            join_nibbles(codes) if encoding.code == "nibble" else codes.to(torch.uint8),
            scales[..., 0].to(encoding.scale_dtype),
            None if zeros is None else zeros[..., 0].to(torch.uint8),
        )

    return Source(source.shape, encoding, read, source.whole)


def in_groups(weights: Tensor, size: int) -> Tensor:
    """[rows, groups, size], padded with zeros."""
    padded = torch.nn.functional.pad(weights.contiguous(), (0, -weights.shape[1] % size))
    return padded.reshape(len(weights), -1, size)


def nearest_e2m1(values: Tensor) -> Tensor:
    levels = torch.tensor(E2M1[:8])
    return torch.bucketize(values.abs(), (levels[:-1] + levels[1:]) / 2) + 8 * (values < 0)


# These take [rows, groups, inputs of a group], and give codes, scales and zeros.
Rounded = tuple[Tensor, Tensor, Tensor | None]


def _int8(groups: Tensor) -> Rounded:
    scales = _stored(largest(groups) / 127)
    return (groups / scales).round().clamp(-128, 127) + 128, scales, None


def _int4(groups: Tensor) -> Rounded:
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    scales = _stored((high - low).clamp(min=_TINY) / 15)
    zeros = (-low / scales).round()
    return ((groups / scales).round() + zeros).clamp(0, 15), scales, zeros


def _fp8(groups: Tensor) -> Rounded:
    scales = largest(groups) / 448
    return (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales, None


def _mxfp4(groups: Tensor) -> Rounded:
    scales = (largest(groups) / 7).log2().ceil().exp2()  # up to 7 is nearest to the top level, 6
    return nearest_e2m1(groups / scales), scales, None


def largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(2, True).clamp(min=_TINY)


def _stored(scales: Tensor) -> Tensor:
    """Rounds a scale before it is used, so that the codes make up for the rounding."""
    return scales.bfloat16().float()


FORMATS = {
    "int8": (INT8, _int8),
    "int4": (INT4, _int4),
    "fp8": (FP8, _fp8),
    "mxfp4": (MXFP4, _mxfp4),
}
