"""A matrix that has not been read yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from chitu.ops.encoding import FLOATS, Encoded, Encoding
from chitu.weights.parameters import Shape, VectorParameter

_PIECE = 1 << 19  # elements that a thread reads at a time


@dataclass(frozen=True)
class Source:
    shape: tuple[int, int]
    encoding: Encoding
    read: Callable[[slice], Encoded]  # these rows, with both ends given
    whole: bool = False  # it is computed in one go, so it should be read in one
    # Where `read` has to touch all that it gives: the same, with the codes of only some inputs.
    read_within: Callable[[slice, range], Encoded] | None = None

    @classmethod
    def of_floats(
        cls,
        shape: tuple[int, int],
        dtype: torch.dtype,
        read: Callable[[slice], Tensor],
        whole: bool = False,
    ) -> "Source":
        return cls(shape, FLOATS[dtype], lambda rows: Encoded(read(rows).to(dtype)), whole)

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

        def read(within: slice) -> Encoded:
            within = slice(rows.start + within.start, rows.start + within.stop)
            return narrow((self.read_within or self._read_within)(within, columns))

        return Source((len(rows), len(columns)), encoding, read, self.whole)

    def _read_within(self, rows: slice, columns: range) -> Encoded:
        whole = self.read(rows)  # a view of the file, so far untouched
        return whole._replace(codes=self.encoding.code_columns(whole.codes, columns))

    def pieces(self) -> Iterator[slice]:
        rows, inputs = self.shape
        step = rows if self.whole else max(_PIECE // inputs // 32, 1) * 32
        return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


class WeightReader(Protocol):
    """Raises ChituError for a tensor that it lacks, or has in another shape."""

    def vector(self, vector: VectorParameter) -> Tensor: ...

    def matrix(self, name: str, shape: Shape) -> Source: ...
