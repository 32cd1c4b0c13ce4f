"""What a model declares of its weights. Declaring allocates nothing, so it also sizes a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

import torch
from torch import Tensor

from chitu.ops.interface import Matrix, Ops

Shape = tuple[int, ...]


class VectorParameter:
    """A norm's weight or a bias. These are small, so they are always held in float32."""

    value: Tensor

    def __init__(self, sources: dict[str, Shape]) -> None:
        self.sources = sources  # checkpoint tensors, to be stacked in this order

    def dtype(self, wanted: torch.dtype) -> torch.dtype:
        return torch.float32

    def allocate(self, ops: Ops, dtype: torch.dtype) -> None:
        self.value = torch.empty(sum(shape[0] for shape in self.sources.values()))

    def write_rows(self, first: int, rows: Tensor) -> None:
        self.value[first : first + len(rows)] = rows


class MatrixParameter:
    value: Matrix

    def __init__(self, sources: dict[str, Shape], gated: bool) -> None:
        self.sources = sources
        self.gated = gated

    def dtype(self, wanted: torch.dtype) -> torch.dtype:
        return wanted

    def allocate(self, ops: Ops, dtype: torch.dtype) -> None:
        rows, inputs = zip(*self.sources.values(), strict=True)
        self.value = ops.matrix(rows[0] if self.gated else sum(rows), inputs[0], dtype, self.gated)

    def write_rows(self, first: int, rows: Tensor) -> None:
        self.value.write_rows(first, rows)


Parameter = VectorParameter | MatrixParameter


@dataclass(frozen=True)
class Parameters:
    """A model's declarations, seen from one prefix of the checkpoint's names."""

    prefix: str = ""
    declared: list[Parameter] = field(default_factory=list)
    ties: dict[str, str] = field(default_factory=dict)  # a second name -> the declared one

    def under(self, name: str) -> "Parameters":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def vector(self, lengths: Mapping[str, int]) -> VectorParameter:
        vector = VectorParameter({self.prefix + name: (n,) for name, n in lengths.items()})
        self.declared.append(vector)
        return vector

    def matrix(self, rows: Mapping[str, int], inputs: int, gated: bool = False) -> MatrixParameter:
        shapes: dict[str, Shape] = {self.prefix + name: (n, inputs) for name, n in rows.items()}
        matrix = MatrixParameter(shapes, gated)
        self.declared.append(matrix)
        return matrix

    def tie(self, name: str, to: str) -> None:
        self.ties[self.prefix + name] = self.prefix + to

    def shapes(self) -> dict[str, Shape]:
        return {name: shape for p in self.declared for name, shape in p.sources.items()}

    def size(self, dtype: torch.dtype) -> int:
        """Bytes, once loaded."""
        return sum(
            prod(shape) * parameter.dtype(dtype).itemsize
            for parameter in self.declared
            for shape in parameter.sources.values()
        )
