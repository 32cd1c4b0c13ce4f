"""Weights on a GPU. Matrices that are used together are joined, so that one call reads them all."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from chitu.ops.encoding import Encoded, Encoding
from chitu.ops.reference import PlainMatrix


class GpuMatrix(PlainMatrix):
    def __init__(
        self,
        place: torch.device,
        shape: tuple[int, int],
        encoding: Encoding,
        operand: torch.dtype,
        bias: Tensor | None,
    ) -> None:
        """`operand` is what its weights and inputs are multiplied as."""
        with place:
            super().__init__(shape, encoding, bias)
        self.operand = operand

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be entries of one bank."""
        encoding = replace(self.encoding, scattered=(0,) * bool(self.encoding.scattered))
        return self.outputs, self.inputs, encoding, self.operand


@dataclass(frozen=True)
class StackedWeights:
    """Entries that are chosen among, such as experts. Each is some matrices, top to bottom."""

    parts: Encoded  # [entries, outputs, ...]
    inputs: int
    encoding: Encoding
    operand: torch.dtype
    bias: Tensor | None  # [entries, outputs]
    group_of: Tensor | None  # [entries, inputs], where groups are scattered
    levels: Tensor | None  # of the nibbles

    @property
    def outputs(self) -> int:
        return self.parts.codes.shape[1]

    @property
    def is_plain(self) -> bool:
        """Whether a library can multiply it as it is."""
        return self.parts.codes.dtype == self.operand


def join(entries: Sequence[Sequence[GpuMatrix]]) -> list[StackedWeights]:
    """Banks whose outputs lie side by side: just one, unless an entry mixes number formats."""

    def formats(column: int) -> object:
        return [(entry[column].encoding, entry[column].operand) for entry in entries]

    runs = [list(run) for _, run in groupby(range(len(entries[0])), formats)]
    return [_bank([entry[run[0] : run[-1] + 1] for entry in entries]) for run in runs]


def _bank(entries: Sequence[Sequence[GpuMatrix]]) -> StackedWeights:
    """The matrices become views of it, so their own memory is freed."""
    first, matrices = entries[0][0], [matrix for entry in entries for matrix in entry]
    encoding, place = first.encoding, first.parts.codes.device
    columns = zip(*(matrix.parts for matrix in matrices), strict=True)
    whole = Encoded._make(
        None if c[0] is None else torch.cat(c) if c[1:] else c[0] for c in columns
    )
    for matrix, rows in zip(matrices, _spans(matrices), strict=True):
        matrix.parts = whole.select(rows)

    bias = group_of = levels = None
    if any(matrix.bias is not None for matrix in matrices):
        each = [
            torch.zeros(m.outputs, device=place) if m.bias is None else m.bias for m in matrices
        ]
        bias = torch.cat(each).view(len(entries), -1)
    if encoding.scattered:
        group_of = torch.tensor([entry[0].encoding.scattered for entry in entries]).int().to(place)
    if encoding.levels:
        levels = torch.tensor(encoding.levels).to(place)
    parts = Encoded._make(None if p is None else p.unflatten(0, (len(entries), -1)) for p in whole)
    bank = StackedWeights(parts, first.inputs, encoding, first.operand, bias, group_of, levels)
    return replace(bank, bias=bias.to(bank.operand)) if bank.is_plain and bias is not None else bank


def _spans(matrices: Sequence[GpuMatrix]) -> Iterator[slice]:
    end = 0
    for matrix in matrices:
        yield slice(end, end := end + matrix.outputs)
