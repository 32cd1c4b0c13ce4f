"""Grouped-query attention over the paged cache."""

from torch import Tensor

from chitu.layers.linear import Linear
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Ops
from chitu.protocol.state import PagedState
from chitu.weights.parameters import Parameters


class Attention:
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        rotary: Rotary,
        *,
        hidden: int,
        heads: int,
        kv_heads: int,
        width: int,
        window: int | None,
        qkv_bias: bool,
        out_bias: bool,
        head_norm_eps: float | None,
    ) -> None:
        self.ops, self.rotary = ops, rotary
        self.scale = width**-0.5
        self.state = PagedState(parameters.prefix, (2, kv_heads, width), window)
        self.widths = [heads * width, kv_heads * width, kv_heads * width]
        projections = dict(zip(["q_proj", "k_proj", "v_proj"], self.widths, strict=True))
        self.qkv = Linear(ops, parameters, projections, hidden, bias=qkv_bias)
        self.out = Linear(ops, parameters, {"o_proj": hidden}, heads * width, bias=out_bias)
        self.head_norms = head_norm_eps is not None and (
            RMSNorm(ops, parameters.under("q_norm"), width, head_norm_eps),
            RMSNorm(ops, parameters.under("k_norm"), width, head_norm_eps),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, k, v = self.qkv(x).split_with_sizes(self.widths, dim=1)
        if self.head_norms:
            q_norm, k_norm = self.head_norms
            q, k = q_norm(q), k_norm(k)
        self.rotary(q, batch.positions)
        self.rotary(k, batch.positions)
        cache = batch.caches[self.state.name]
        self.ops.store(k, v, batch, cache)
        return self.out(self.ops.attend(q, batch, cache, self.scale, self.state.window))
