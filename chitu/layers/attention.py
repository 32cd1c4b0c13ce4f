"""Grouped-query attention over the paged cache."""

from collections.abc import Callable

from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, summed
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Heads, Ops
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


class Attention:
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        rotary: Rotary,
        group: Group,
        *,
        hidden: int,
        heads: int,
        kv_heads: int,
        width: int,
        scale: float,
        window: int | None,
        qkv_bias: bool,
        out_bias: bool,
        head_norm: Callable[[Parameters, int], RMSNorm] | None,
        gated: bool,
    ) -> None:
        """If `gated`, each head of the queries is followed by a gate for its output."""
        self.ops, self.rotary, self.width, self.scale = ops, rotary, width, scale
        self.group, self.gated = group, gated
        wide = 2 * width if gated else width
        projections = [
            parameters.matrix(name, count * size, hidden, bias=qkv_bias).keep_outputs(
                group.shard(count, size)
            )
            for name, count, size in [
                ("q_proj", heads, wide),
                ("k_proj", kv_heads, width),
                ("v_proj", kv_heads, width),
            ]
        ]
        self.qkv = Linear(ops, *projections)
        self.counts = [matrix.shape[0] // width for matrix in projections]  # of this rank's heads
        self.heads = Heads(len(group.shard(heads)), self.counts[1], width, range(width, 2 * width))
        shape, first = (self.heads.cached, 2 * width), group.shard(kv_heads).start
        self.state = PagedState(parameters.prefix, shape, window, first)
        self.states = [self.state]
        out = parameters.matrix("o_proj", hidden, heads * width, bias=out_bias)
        self.out = Linear(ops, out.keep_inputs(group.shard(heads, width)))
        self.head_norms = head_norm and [
            head_norm(parameters.under(name), width) for name in ("q_norm", "k_norm")
        ]
        self.working_width = 3 * sum(self.counts[:2]) * width

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (-1, self.width)).split_with_sizes(self.counts, dim=1)
        if self.gated:
            q, gates = q[:, 0::2], q[:, 1::2]
        if self.head_norms:
            q_norm, k_norm = self.head_norms
            q, k = q_norm(q), k_norm(k)
        self.rotary(q[..., : self.rotary.width], batch.positions)
        self.rotary(k[..., : self.rotary.width], batch.positions)
        cache, values = batch.caches[self.state.name], self.heads.values
        self.ops.write_kv(k, batch, cache, channel=0)
        self.ops.write_kv(v, batch, cache, channel=values.start)
        y = self.ops.attend(q, batch, cache, values, self.scale, self.state.window)
        if self.gated:
            self.ops.gate_by(y, gates)
        return summed(self.ops, self.group, self.out(y.flatten(1)))
