"""The feed-forward network, gated or plain, and its tensor parallelism."""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Self

from torch import Tensor

from chitu.distributed.group import Group, ShardGroup
from chitu.layers.linear import all_reduce, unfuse
from chitu.ops.reference import Ops
from chitu.ops.types import Activation, Batch, DPMetadata
from chitu.weights.parameters import Parameters


@dataclass(frozen=True)
class MLPNames:
    """An MLP's modules in the checkpoint."""

    gate: str | None = "gate_proj"  # None: it is not gated
    up: str = "up_proj"  # the same as `gate`, if one tensor has the gate's rows and then these
    down: str = "down_proj"


class MLP:
    """down(act(gate(x)) × up(x)), or with no gate, down(act(up(x)))."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: Activation,
        names: MLPNames,
        bias: bool = False,
        limit: float = inf,
    ) -> None:
        """`limit` clamps the gate from above, and the up projection on both sides."""
        self.ops, self.activation, self.limit = ops, activation, limit
        self.intermediate_size = size = intermediate_size
        if names.gate == names.up:
            halves = [range(size), range(size, 2 * size)]
            inputs = unfuse(parameters, names.up, (2 * size, hidden_size), halves, bias)
        else:
            modules = filter(None, (names.gate, names.up))
            inputs = [parameters.matrix(name, size, hidden_size, bias=bias) for name in modules]
        self.matrices = [*inputs, parameters.matrix(names.down, hidden_size, size, bias=bias)]

    def shard(self, group: Group) -> Self:
        """Keeps this rank's part of the intermediate size. The ranks' outputs must be summed."""
        *inputs, down = self.matrices
        part = group.shard(self.intermediate_size)
        for matrix in inputs:
            matrix.keep_outputs(part)
        down.keep_inputs(part)
        self.intermediate_size = len(part)
        return self

    def __call__(self, x: Tensor, wanted: Tensor | None = None) -> Tensor:
        *inputs, down = (matrix.value for matrix in self.matrices)
        inner = self.ops.linear(x, inputs, self.activation, self.limit, wanted)
        return self.ops.linear(inner, [down], wanted=wanted)


class ParallelMLP:
    """A dense layer's MLP, sharded over a group that may span data-parallel ranks."""

    def __init__(self, ops: Ops, mlp: MLP, shards: ShardGroup) -> None:
        self.ops, self.mlp, self.shards = ops, mlp.shard(shards.group), shards
        self.working_width = 2 * mlp.intermediate_size * shards.dp.size

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.shards.dp.size == 1:
            return all_reduce(self.ops, self.shards.group, self.mlp(x, batch.wanted))
        y = self.ops.empty(x.shape)
        self.ops.on_host(partial(self._across_dp, batch.dp_metadata), x, y)
        return y

    def _across_dp(self, dp_metadata: DPMetadata, x: Tensor, y: Tensor) -> None:
        shards, rows = self.shards, dp_metadata.rows
        outputs = self.mlp(shards.dp.all_gather(x, rows)())
        shards.reduce_scatter(outputs, rows, into=y)()
