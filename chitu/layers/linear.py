"""Matrix products, and the feed-forward network made of three."""

from functools import partial
from math import inf
from typing import Self

from torch import Tensor

from chitu.distributed.group import Group, Team
from chitu.layers.dispatch import AllGather, run_in_turns
from chitu.ops.interface import Batch, Lockstep, Ops
from chitu.weights.parameters import MatrixParameter, Parameters


class Linear:
    """Projections of one input, computed together. Their outputs lie side by side."""

    def __init__(self, ops: Ops, *matrices: MatrixParameter) -> None:
        self.ops, self.matrices = ops, matrices

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, [matrix.value for matrix in self.matrices])


class GatedMLP:
    def __init__(
        self,
        ops: Ops,
        gate: MatrixParameter,
        up: MatrixParameter,
        down: MatrixParameter,
        limit: float = inf,
    ) -> None:
        self.ops, self.matrices, self.limit = ops, (gate, up, down), limit
        self.width = up.shape[0]

    def split(self, group: Group) -> Self:
        """Keeps this rank's part of the width. The ranks' outputs add up to the whole's."""
        gate, up, down = self.matrices
        part = group.share(self.width)
        gate.keep_outputs(part)
        up.keep_outputs(part)
        down.keep_inputs(part)
        self.width = len(part)
        return self

    def __call__(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        gate, up, down = (matrix.value for matrix in self.matrices)
        inner = self.ops.linear(x, [gate, up], True, self.limit, wanted)
        return self.ops.linear(inner, [down], wanted=wanted)


class DenseFeedForward:
    """An MLP that a team splits."""

    def __init__(self, ops: Ops, mlp: GatedMLP, team: Team) -> None:
        self.ops, self.mlp, self.team = ops, mlp.split(team.group), team
        self.working_width = 2 * mlp.width * team.peers.size

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.team.peers.size == 1:
            return summed(self.ops, self.team.group, self.mlp(x, batch.wanted))
        y = self.ops.empty(x.shape)
        self.ops.on_host(partial(self._for_all_peers, batch.lockstep), x, y)
        return y

    def _for_all_peers(self, lockstep: Lockstep, x: Tensor, y: Tensor) -> None:
        run_in_turns([AllGather(self.team, self.mlp)(x, y, lockstep.rows)])


def summed(ops: Ops, group: Group, x: Tensor) -> Tensor:
    """x, with the other ranks' added to it."""
    if group.size > 1:
        ops.on_host(group.sum, x)
    return x


def gated_mlp(
    ops: Ops,
    parameters: Parameters,
    hidden: int,
    width: int,
    *,
    bias: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    limit: float = inf,
) -> GatedMLP:
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    named = zip(names, shapes, strict=True)
    gate, up, down = (parameters.matrix(name, *shape, bias=bias) for name, shape in named)
    return GatedMLP(ops, gate, up, down, limit)
