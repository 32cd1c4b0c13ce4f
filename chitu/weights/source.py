"""A matrix that has not been read yet."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from chitu.ops.encoding import FLOATS, Encoded, Encoding
from chitu.weights.parameters import Shape

PIECE = 1 << 19  # elements that a thread reads at a time


@dataclass(frozen=True)
class Source:
    shape: tuple[int, int]
    encoding: Encoding
    read: Callable[[slice], Encoded]  # these rows, with both ends given
    whole: bool = False  # it is computed in one go, so it should be read in one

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

    def part(self, rows: range) -> "Source":
        def read(within: slice) -> Encoded:
            return self.read(slice(rows.start + within.start, rows.start + within.stop))

        return (
            self
            if len(rows) == self.shape[0]
            else replace(self, shape=(len(rows), self.shape[1]), read=read)
        )

    def pieces(self) -> Iterator[slice]:
        rows, inputs = self.shape
        step = rows if self.whole else max(PIECE // inputs // 32, 1) * 32
        return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


class Checkpoint(Protocol):
    """Raises ChituError for a tensor that it lacks, or has in another shape."""

    def vector(self, name: str, length: int) -> Tensor: ...

    def matrix(self, name: str, shape: Shape) -> Source: ...
