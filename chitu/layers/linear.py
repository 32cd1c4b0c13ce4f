"""Matrix products, and the feed-forward network made of three."""

from functools import partial
from math import inf
from typing import Self

import torch
from torch import Tensor

from chitu.distributed.group import Group, Team
from chitu.layers.dispatch import AllGather, run_in_turns
from chitu.ops.interface import Batch, DPMetadata, Ops
from chitu.weights.parameters import MatrixParameter, Parameters

# MERGED chitu.layers.linear
# Matrix products, and the feed-forward network made of three.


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
        part = group.shard(self.width)
        gate.keep_outputs(part)
        up.keep_outputs(part)
        down.keep_inputs(part)
        self.width = len(part)
        return self

    def __call__(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        gate, up, down = (matrix.value for matrix in self.matrices)
        inner = self.ops.linear(x, [gate, up], "silu", self.limit, wanted)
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
        self.ops.on_host(partial(self._for_all_peers, batch.dp_metadata), x, y)
        return y

    def _for_all_peers(self, dp_metadata: DPMetadata, x: Tensor, y: Tensor) -> None:
        run_in_turns([AllGather(self.team, self.mlp)(x, y, dp_metadata.rows)])


def summed(ops: Ops, group: Group, x: Tensor) -> Tensor:
    """x, with the other ranks' added to it."""
    if group.size > 1:
        ops.on_host(group.all_reduce, x)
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


# MERGED chitu.layers.vocabulary
# The embedding and the head. Ranks split them by token, evenly or not.


class Embedding:
    def __init__(self, ops: Ops, table: MatrixParameter, size: int, group: Group) -> None:
        """`table` has this rank's share of `size` tokens."""
        self.ops, self.table, self.group = ops, table, group
        self.first = group.shard(size).start

    def __call__(self, tokens: Tensor, scale: float) -> Tensor:
        found = self.ops.embed(tokens, self.table.value, scale, self.first)
        return summed(self.ops, self.group, found)


class Head:
    def __init__(self, ops: Ops, table: MatrixParameter, size: int, team: Team) -> None:
        self.ops, self.table, self.team = ops, table, team
        self.widths = [len(team.group.shard(size, of=rank)) for rank in range(team.group.size)]

    def __call__(self, hidden: Tensor) -> Tensor:
        """Every rank of the team must call it, if only with no rows."""
        team = self.team
        if team.group.size == 1:
            return self.ops.linear(hidden, [self.table.value])
        rows = team.peers.tell(len(hidden))
        logits = self.ops.linear(team.peers.all_gather(hidden, rows)(), [self.table.value])
        return torch.cat(team.hand_back(logits, rows, self.widths)(), dim=1)
