"""The embedding and the head. Ranks split them by token, evenly or not."""

import torch
from torch import Tensor

from chitu.distributed.group import Group, Team
from chitu.layers.linear import summed
from chitu.ops.interface import Ops
from chitu.weights.parameters import MatrixParameter


class Embedding:
    def __init__(self, ops: Ops, table: MatrixParameter, size: int, group: Group) -> None:
        """`table` has this rank's share of `size` tokens."""
        self.ops, self.table, self.group = ops, table, group
        self.first = group.share(size).start

    def __call__(self, tokens: Tensor, scale: float) -> Tensor:
        found = self.ops.embed(tokens, self.table.value, scale, self.first)
        return summed(self.ops, self.group, found)


class Head:
    def __init__(self, ops: Ops, table: MatrixParameter, size: int, team: Team) -> None:
        self.ops, self.table, self.team = ops, table, team
        self.widths = [len(team.group.share(size, of=rank)) for rank in range(team.group.size)]

    def __call__(self, hidden: Tensor) -> Tensor:
        """Every rank of the team must call it, if only with no rows."""
        team = self.team
        if team.group.size == 1:
            return self.ops.linear(hidden, [self.table.value])
        rows = team.peers.tell(len(hidden))
        logits = self.ops.linear(team.peers.gather(hidden, rows)(), [self.table.value])
        return torch.cat(team.hand_back(logits, rows, self.widths)(), dim=1)
