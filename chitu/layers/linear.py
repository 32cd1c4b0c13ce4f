"""Linear layers: projections, the embedding and the LM head."""

from collections.abc import Sequence

from torch import Tensor

from chitu.distributed.group import Group, ShardGroup
from chitu.ops.reference import Ops
from chitu.weights.parameters import MatrixParameter, Parameters, VectorParameter


class Linear:
    """Projections of one input, computed together. Their outputs are concatenated."""

    def __init__(self, ops: Ops, *matrices: MatrixParameter) -> None:
        self.ops, self.matrices = ops, matrices

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, [matrix.value for matrix in self.matrices])


class Embedding:
    """A vocabulary-parallel embedding. `table` is this rank's shard of `size` rows."""

    def __init__(
        self, ops: Ops, table: MatrixParameter, size: int, group: Group, offset: int = 0
    ) -> None:
        """The id 0 has the row `offset`."""
        self.ops, self.table, self.group = ops, table, group
        self.first = group.shard(size).start - offset

    def __call__(self, ids: Tensor, scale: float = 1.0) -> Tensor:
        found = self.ops.embed(ids, self.table.value, scale, self.first)
        return all_reduce(self.ops, self.group, found)


class LMHead:
    """A vocabulary-parallel head. The shards need not be equal."""

    def __init__(self, ops: Ops, table: MatrixParameter, size: int, shards: ShardGroup) -> None:
        self.ops, self.table, self.shards = ops, table, shards
        group = shards.group
        self.shard_sizes = [len(group.shard(size, of=rank)) for rank in range(group.size)]

    def __call__(self, hidden: Tensor) -> Tensor:
        """Every rank of the group must call it, if only with no rows."""
        if self.shards.group.size == 1:
            return self.ops.linear(hidden, [self.table.value])
        rows = self.shards.dp.all_gather_int(len(hidden))
        logits = self.ops.linear(self.shards.dp.all_gather(hidden, rows)(), [self.table.value])
        return self.shards.gather_outputs(logits, rows, self.shard_sizes)


def all_reduce(ops: Ops, group: Group, x: Tensor) -> Tensor:
    """Sums x over the group in place, as a step that a graph can replay."""
    if group.size > 1:
        ops.on_host(group.all_reduce, x)
    return x


def unfuse(
    parameters: Parameters, module: str, shape: tuple[int, int], parts: Sequence[range], bias: bool
) -> list[MatrixParameter]:
    """Declares a matrix for each range of rows of a fused tensor, such as qkv_proj."""
    matrices = [
        parameters.part(f"{module}.{i}", parameters.shard(module, shape, rows))
        for i, rows in enumerate(parts)
    ]
    if bias:
        fused = parameters.vector(f"{module}.bias", shape[0])
        for matrix, rows in zip(matrices, parts, strict=True):
            matrix.bias = _BiasView(fused, rows)
    return matrices


class _BiasView(VectorParameter):
    """Some rows of a fused bias, which is loaded whole. Sharding narrows it through `part`."""

    def __init__(self, fused: VectorParameter, rows: range) -> None:
        super().__init__(fused.name, (len(rows),))
        self._fused, self._rows = fused, slice(rows.start, rows.stop)

    @property
    def value(self) -> Tensor:  # type: ignore[override]
        return self._fused.value[self._rows][self.part]
