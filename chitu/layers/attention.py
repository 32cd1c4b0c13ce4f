"""Grouped-query attention over the paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, all_reduce, unfuse
from chitu.layers.norm import Norm, RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionSpec, Batch, QKOptions
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class AttentionNames:
    """Attention's modules in the checkpoint."""

    qkv: tuple[str, str, str] | str = ("q_proj", "k_proj", "v_proj")  # or one fused module
    out: str = "o_proj"
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")
    sinks: str = "sinks"


class Attention:
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        group: Group,
        *,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        names: AttentionNames,
        rotary: Rotary | None,
        scale: float | None = None,
        qk_norm: Callable[[Parameters, int], Norm] | None = None,
        window: int | None = None,
        sinks: bool = False,
        soft_cap: float | None = None,
        causal: bool = True,
        qkv_bias: bool = False,
        out_bias: bool = False,
        output_gate: bool = False,
    ) -> None:
        """
        `scale` multiplies the scores, and is 1 / √head_dim by default. `soft_cap` bounds them.
        `qk_norm` makes the RMSNorm of each query head, and that of each key head.
        `window` is how many tokens a token sees, itself included.
        `sinks` adds a learned logit for each head to the softmax.
        With `output_gate`, each query head is followed by a sigmoid gate for that head's output.
        """
        self.ops, self.group, self.head_dim, self.rotary = ops, group, head_dim, rotary
        self.scale, self.soft_cap = scale or head_dim**-0.5, soft_cap or 0.0
        self.causal, self.output_gate = causal, output_gate

        query = (num_heads, 2 * head_dim if output_gate else head_dim)
        shapes = [query, (num_kv_heads, head_dim), (num_kv_heads, head_dim)]
        sizes = [count * width for count, width in shapes]
        if isinstance(names.qkv, str):
            ends = accumulate(sizes)
            parts = [range(end - size, end) for end, size in zip(ends, sizes, strict=True)]
            qkv = unfuse(parameters, names.qkv, (sum(sizes), hidden_size), parts, qkv_bias)
        else:
            named = zip(names.qkv, sizes, strict=True)
            qkv = [parameters.matrix(name, n, hidden_size, bias=qkv_bias) for name, n in named]
        for matrix, shape in zip(qkv, shapes, strict=True):
            matrix.keep_outputs(group.shard(*shape))
        self.qkv_proj = Linear(ops, *qkv)
        self.split_sizes = [matrix.shape[0] // head_dim for matrix in qkv]  # in heads
        out = parameters.matrix(names.out, hidden_size, num_heads * head_dim, bias=out_bias)
        self.o_proj = Linear(ops, out.keep_inputs(group.shard(num_heads, head_dim)))

        own, own_kv = group.shard(num_heads), group.shard(num_kv_heads)
        self.qk_norms = qk_norm and [qk_norm(parameters.under(n), head_dim) for n in names.qk_norms]
        self.sinks = parameters.vector(names.sinks, num_heads, part=own) if sinks else None
        self.values = range(head_dim, 2 * head_dim)  # a cache entry is [key | value]
        self.heads = (
            None
            if sinks
            else AttentionSpec(len(own), len(own_kv), head_dim, self.values, self.soft_cap, causal)
        )
        self.state = PagedState(
            parameters.prefix, (len(own_kv), 2 * head_dim), window, own_kv.start
        )
        self.states = [self.state]
        self.working_width = 3 * sum(self.split_sizes[:2]) * head_dim

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, cache = self.ops, batch.caches[self.state.name]
        qkv = self.qkv_proj(x).unflatten(1, (-1, self.head_dim))
        q, k, v = qkv.split_with_sizes(self.split_sizes, dim=1)
        if self.output_gate:
            q, gates = q[:, 0::2], q[:, 1::2]
        q = ops.prepare_qkv(q, k, v, self._qk_options, batch, cache)
        args = (q, batch, cache, self.values, self.scale, self.state.window)
        if self.sinks:
            attended = ops.attend_with_lse(*args, soft_cap=self.soft_cap, causal=self.causal)
            y = ops.merge_attention(attended, None, self.sinks.value)
        else:
            y = ops.attend(*args, soft_cap=self.soft_cap, causal=self.causal)
        if self.output_gate:
            ops.apply_gate(y, gates)
        return all_reduce(ops, self.group, self.o_proj(y.flatten(1)))

    @property
    def _qk_options(self) -> QKOptions:
        """It refers to weights, which exist only once the model is loaded."""
        norms, eps, rotary = None, 0.0, self.rotary
        if self.qk_norms:
            q, k = self.qk_norms
            assert isinstance(q, RMSNorm) and isinstance(k, RMSNorm)
            norms, eps = (q.weight.value, k.weight.value), q.eps
        if not rotary:
            return QKOptions(norms, eps, None, False)
        return QKOptions(norms, eps, rotary.table, rotary.interleaved)
