"""A matrix that has not been read yet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Protocol

import torch
from torch import Tensor

from chitu.ops.encoding import FLOATS, Encoded, Encoding, nibble_columns
from chitu.weights.parameters import Shape, VectorParameter

PIECE = 1 << 19  # elements that a thread reads at a time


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
        encoding, groups = _narrowed(self.encoding, self.shape[1], columns)

        def read(within: slice) -> Encoded:
            within = slice(rows.start + within.start, rows.start + within.stop)
            codes, *by_group = (self.read_within or self._read_within)(within, columns)
            assert codes is not None
            return Encoded(codes, *(None if each is None else each[:, groups] for each in by_group))

        return Source((len(rows), len(columns)), encoding, read, self.whole)

    def _read_within(self, rows: slice, columns: range) -> Encoded:
        whole = self.read(rows)  # a view of the file, so far untouched
        if self.encoding.code == "nibble":
            return whole._replace(codes=nibble_columns(whole.codes, columns))
        return whole._replace(codes=whole.codes[:, columns.start : columns.stop])

    def pieces(self) -> Iterator[slice]:
        rows, inputs = self.shape
        step = rows if self.whole else max(PIECE // inputs // 32, 1) * 32
        return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def _narrowed(encoding: Encoding, inputs: int, columns: range) -> tuple[Encoding, Sequence[int]]:
    """The encoding of these inputs alone, and which of the old groups each of its groups is.

    A cut through a group makes the groups smaller, and repeats their scales.
    """
    size, count = encoding.group_size, encoding.groups(inputs)
    if not encoding.low_bit or len(columns) == inputs:
        return encoding, range(count)
    if encoding.scattered:  # any input may be in any group, so all stay
        scattered = encoding.scattered[columns.start : columns.stop]
        narrow = replace(encoding, group_size=max(len(columns) // count, 1), scattered=scattered)
        return narrow, [min(group, count - 1) for group in range(narrow.groups(len(columns)))]
    in_one_group = columns[0] // size == columns[-1] // size
    run = size if in_one_group else gcd(size, columns.start)
    return replace(encoding, group_size=run), [column // size for column in columns[::run]]


class Checkpoint(Protocol):
    """Raises ChituError for a tensor that it lacks, or has in another shape."""

    def vector(self, vector: VectorParameter) -> Tensor: ...

    def matrix(self, name: str, shape: Shape) -> Source: ...
