"""Weights on a GPU. Matrices that are used together are stacked, for one GEMM to read them all."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import gcd

import torch
from torch import Tensor

from chitu.ops.encoding import Encoded, Encoding, Split
from chitu.ops.gpu.device import Gpu


class GpuMatrix:
    """Its parts are those of its encoding, with one row of scales for each block of rows."""

    def __init__(
        self,
        gpu: Gpu,
        shape: tuple[int, int],
        encoding: Encoding,
        operand: torch.dtype,
        bias: Tensor | None,
    ) -> None:
        """`operand` is what its weights and inputs are multiplied as."""
        (self.outputs, self.inputs), self.encoding = shape, encoding
        self.bias, self.operand, self._gpu, place = bias, operand, gpu, gpu.torch_device
        codes, *factors = encoding.empty(*shape, device="meta")
        blocks = -(-self.outputs // encoding.block_rows)
        self.parts = Encoded(
            torch.empty_like(codes, device=place),
            *(None if p is None else torch.empty_like(p[:blocks], device=place) for p in factors),
        )

    def write_rows(self, first: int, rows: Encoded) -> None:
        high, (codes, *factors) = self.encoding.block_rows, rows
        self._gpu.copy_in(self.parts.codes[first : first + len(codes)], codes)
        for whole, part in zip(self.parts[1:], factors, strict=True):
            if whole is not None and part is not None:
                tops = part[-first % high :: high]  # the rows that start a block
                self._gpu.copy_in(whole[-(-first // high) :][: len(tops)], tops)

    def write_blocks(self, first: int, blocks: Tensor, split: Split) -> None:
        self.write_rows(first, split(blocks))

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be entries of one stack."""
        encoding = replace(self.encoding, scattered=(0,) * bool(self.encoding.scattered))
        return self.outputs, self.inputs, encoding, self.operand

    def shorten_blocks(self, high: int) -> None:
        """Repeats the scales, for blocks of `high` rows."""
        if (times := self.encoding.block_rows // high) > 1:
            assert self.parts.scales is not None
            scales = self.parts.scales.repeat_interleave(times, 0)[: -(-self.outputs // high)]
            self.parts = self.parts._replace(scales=scales)
            self.encoding = replace(self.encoding, block_rows=high)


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
    def gives_float32(self) -> bool:
        """As a router does, whatever the dtype of its inputs."""
        return self.operand == torch.float32 and not self.encoding.low_bit

    @property
    def is_plain(self) -> bool:
        """Whether torch can multiply it as it is."""
        return self.parts.codes.dtype == self.operand


def stack_weights(entries: Sequence[Sequence[GpuMatrix]]) -> list[StackedWeights]:
    """Stacks whose outputs lie side by side: just one, unless an entry mixes formats."""

    def formats(column: int) -> object:
        return [
            (replace(entry[column].encoding, block_rows=1), entry[column].operand)
            for entry in entries
        ]

    runs = [list(run) for _, run in groupby(range(len(entries[0])), formats)]
    return [_stack([entry[run[0] : run[-1] + 1] for entry in entries]) for run in runs]


def _stack(entries: Sequence[Sequence[GpuMatrix]]) -> StackedWeights:
    """The matrices become views of it, so their own memory is freed."""
    first, matrices = entries[0][0], [matrix for entry in entries for matrix in entry]
    # No block of scales may span two matrices of an entry.
    high = gcd(*(m.encoding.block_rows for m in matrices), *(m.outputs for m in entries[0][:-1]))
    for matrix in matrices:
        matrix.shorten_blocks(high)
    encoding, place = first.encoding, first.parts.codes.device
    columns = zip(*(matrix.parts for matrix in matrices), strict=True)
    whole = Encoded._make(None if parts[0] is None else _concatenate(parts) for parts in columns)
    for field, part in whole._asdict().items():
        if part is not None:
            views = part.split([len(getattr(matrix.parts, field)) for matrix in matrices])
            for matrix, view in zip(matrices, views, strict=True):
                matrix.parts = matrix.parts._replace(**{field: view})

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
