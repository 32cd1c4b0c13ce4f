"""Weights on a GPU. Matrices that are used together are stacked, for one GEMM to read them all."""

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
        """Matrices of one kind can be entries of one stack."""
        encoding = replace(self.encoding, scattered=(0,) * bool(self.encoding.scattered))
        return self.outputs, self.inputs, encoding, self.operand


@dataclass(frozen=True)
class StackedWeights:
    """Equal entries, such as experts or heads. An entry is some matrices, one below another."""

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
        """Whether torch can multiply it as it is."""
        return self.parts.codes.dtype == self.operand


def stack_weights(entries: Sequence[Sequence[GpuMatrix]]) -> list[StackedWeights]:
    """Stacks whose outputs lie side by side: just one, unless an entry mixes formats."""

    def formats(column: int) -> object:
        return [(entry[column].encoding, entry[column].operand) for entry in entries]

    runs = [list(run) for _, run in groupby(range(len(entries[0])), formats)]
    return [_stack([entry[run[0] : run[-1] + 1] for entry in entries]) for run in runs]


def _stack(entries: Sequence[Sequence[GpuMatrix]]) -> StackedWeights:
    """The matrices become views of it, so their own memory is freed."""
    first, matrices = entries[0][0], [matrix for entry in entries for matrix in entry]
    encoding, place = first.encoding, first.parts.codes.device
    columns = zip(*(matrix.parts for matrix in matrices), strict=True)
    whole = Encoded._make(None if parts[0] is None else _concatenate(parts) for parts in columns)
    for matrix, rows in zip(matrices, _row_ranges(matrices), strict=True):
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
    stack = StackedWeights(parts, first.inputs, encoding, first.operand, bias, group_of, levels)
    return (
        replace(stack, bias=bias.to(stack.operand))
        if stack.is_plain and bias is not None
        else stack
    )


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    """As bytes, since torch has few operations on its 8-bit floats."""
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)


def _row_ranges(matrices: Sequence[GpuMatrix]) -> Iterator[slice]:
    end = 0
    for matrix in matrices:
        yield slice(end, end := end + matrix.outputs)
