"""Grouped-query attention over the paged cache."""

from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, summed
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Heads, Ops
from chitu.protocol.state import PagedState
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
        head_norm_eps: float | None,
    ) -> None:
        self.ops, self.rotary, self.width, self.scale = ops, rotary, width, scale
        self.group = group
        projections = [
            parameters.matrix(name, count * width, hidden, bias=qkv_bias).keep_outputs(
                group.share(count, width)
            )
            for name, count in [("q_proj", heads), ("k_proj", kv_heads), ("v_proj", kv_heads)]
        ]
        self.qkv = Linear(ops, *projections)
        self.counts = [matrix.shape[0] // width for matrix in projections]  # of this rank's heads
        self.heads = Heads(self.counts[0], self.counts[1], width, range(width, 2 * width))
        shape, first = (self.heads.cached, 2 * width), group.share(kv_heads).start
        self.state = PagedState(parameters.prefix, shape, window, first)
        out = parameters.matrix("o_proj", hidden, heads * width, bias=out_bias)
        self.out = Linear(ops, out.keep_inputs(group.share(heads, width)))
        self.head_norms = head_norm_eps is not None and (
            RMSNorm(ops, parameters.under("q_norm"), width, head_norm_eps),
            RMSNorm(ops, parameters.under("k_norm"), width, head_norm_eps),
        )
        self.working_width = 3 * sum(self.counts[:2]) * width

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (-1, self.width)).split_with_sizes(self.counts, dim=1)
        if self.head_norms:
            q_norm, k_norm = self.head_norms
            q, k = q_norm(q), k_norm(k)
        self.rotary(q, batch.positions)
        self.rotary(k, batch.positions)
        cache, values = batch.caches[self.state.name], self.heads.values
        self.ops.store(k, batch, cache, channel=0)
        self.ops.store(v, batch, cache, channel=values.start)
        y = self.ops.attend(q, batch, cache, values, self.scale, self.state.window)
        return summed(self.ops, self.group, self.out(y.flatten(1)))
