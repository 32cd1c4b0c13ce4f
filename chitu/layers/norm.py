"""Normalisation layers."""

from typing import Protocol

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.ops.reference import Ops
from chitu.weights.parameters import Parameters, VectorParameter


class Norm(Protocol):
    weight: VectorParameter

    def __call__(self, x: Tensor, add: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """The norm of x, after scale × add has been added to it in place."""


class RMSNorm:
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        width: int,
        eps: float,
        *,
        offset: float = 0.0,
        gain: float = 1.0,
        name: str = "weight",
    ) -> None:
        """Its weights are gain × (the stored ones + offset)."""
        self.ops = ops
        self.weight = parameters.vector(name, width, prepare=lambda w: gain * (w + offset))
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


class ShardedRMSNorm:
    """Of channels that tensor-parallel ranks divide, in `groups` runs that are normed apart."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        width: int,
        eps: float,
        tp: Group,
        groups: int = 1,
    ) -> None:
        self.ops, self.tp, self.width, self.groups = ops, tp, width, groups
        self.norm, self.own = WeightlessNorm(ops, width // groups, eps), tp.shard(width)
        self.weight = parameters.vector("weight", width, part=self.own)

    def __call__(self, x: Tensor) -> Tensor:
        """x is [rows, this rank's channels]."""
        first = 0
        if self.groups % self.tp.size:  # a group spans ranks
            own, x, first = x, self.ops.empty((len(x), self.width)), self.own.start
            self.ops.on_host(self._gather, own, x)
        y = self.norm(x.unflatten(1, (-1, self.width // self.groups))).flatten(1)
        y = y[:, first : first + len(self.own)]
        self.ops.apply_gate(y, self.weight.value.expand_as(y))
        return y

    def _gather(self, own: Tensor, whole: Tensor) -> None:
        whole.copy_(self.tp.all_gather_columns(own.contiguous(), [len(self.own)] * self.tp.size))


class LayerNorm:
    def __init__(
        self, ops: Ops, parameters: Parameters, width: int, eps: float, *, bias: bool = True
    ) -> None:
        self.ops, self.eps, self.weight = ops, eps, parameters.vector("weight", width)
        self.bias = parameters.vector("bias", width) if bias else None
        self._zeros = torch.zeros(0 if bias else width, device=ops.device.torch_device)

    def __call__(self, x: Tensor, add: Tensor | None = None, scale: float = 1.0) -> Tensor:
        if add is not None:
            self.ops.add(add, x, scale)
        bias = self.bias.value if self.bias else self._zeros
        return self.ops.layer_norm(x, self.weight.value, bias, self.eps)
