"""Normalisation layers."""

from typing import Protocol

import torch
from torch import Tensor

from chitu.ops.reference import Ops
from chitu.weights.parameters import Parameters, VectorParameter


class Norm(Protocol):
    weight: VectorParameter

    def __call__(self, x: Tensor, add: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """The norm of x, after scale × add has been added to it in place."""


class RMSNorm:
    def __init__(
        self, ops: Ops, parameters: Parameters, width: int, eps: float, offset: float = 0.0
    ) -> None:
        """`offset` is added to the stored weights."""
        self.ops = ops
        self.weight = parameters.vector("weight", width, prepare=lambda weight: weight + offset)
        self.eps = eps

    def __call__(self, x: Tensor, add: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if add is None:
            return self.ops.norm(x, self.weight.value, self.eps)
        return self.ops.add_norm(add, scale, x, self.weight.value, self.eps)


class WeightlessNorm:
    """An RMS norm with no weights."""

    def __init__(self, ops: Ops, width: int, eps: float) -> None:
        self.ops, self.eps, self.ones = ops, eps, torch.ones(width, device=ops.device.torch_device)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.ones, self.eps)


class LayerNorm:
    def __init__(self, ops: Ops, parameters: Parameters, width: int, eps: float) -> None:
        self.ops, self.eps = ops, eps
        self.weight, self.bias = (parameters.vector(name, width) for name in ("weight", "bias"))

    def __call__(self, x: Tensor, add: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if add is not None:
            self.ops.add(add, x, scale)
        return self.ops.layer_norm(x, self.weight.value, self.bias.value, self.eps)
