"""Grouped-query attention over the paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import inf

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.errors import ChituError
from chitu.layers.linear import Linear, all_reduce, unfuse
from chitu.layers.norm import Norm, RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionSpec, Batch, PagedCache, QKOptions
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters, VectorParameter

QKV = tuple[Tensor, Tensor, Tensor]  # each is [rows, heads, head_dim]

# What compressed-tensors, ModelOpt, Quark and older tools call the scales of an FP8 cache.
K_SCALES = ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale")
V_SCALES = ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale")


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
        value_is_key: bool = False,
        edit_qkv: Callable[[QKV, Batch], QKV] | None = None,
        kv_scales: bool = False,
        position_bias: VectorParameter | None = None,
    ) -> None:
        """
        `scale` multiplies the scores, and is 1 / √head_dim by default. `soft_cap` bounds them.
        `qk_norm` makes the RMSNorm of each query head, and that of each key head.
        `window` is how many tokens a token sees, itself included.
        `sinks` adds a learned logit for each head to the softmax.
        With `output_gate`, each query head is followed by a sigmoid gate for that head's output.
        With `value_is_key`, the key's projection serves for the value too.
        `edit_qkv` comes straight after the projections, before any QK norm and the rotation.
        `kv_scales` says that the checkpoint may have scales for an FP8 cache.
        `position_bias` is the `bias` of the op `attend`, for this rank's heads.
        """
        self.ops, self.group, self.head_dim, self.rotary = ops, group, head_dim, rotary
        self.scale, self.soft_cap = scale or head_dim**-0.5, soft_cap or 0.0
        self.causal, self.output_gate, self.edit_qkv = causal, output_gate, edit_qkv
        self.position_bias = position_bias

        query = (num_heads, 2 * head_dim if output_gate else head_dim)
        shapes = [query, *[(num_kv_heads, head_dim)] * (2 - value_is_key)]
        sizes = [count * width for count, width in shapes]
        if isinstance(names.qkv, str):
            ends = accumulate(sizes)
            parts = [range(end - size, end) for end, size in zip(ends, sizes, strict=True)]
            qkv = unfuse(parameters, names.qkv, (sum(sizes), hidden_size), parts, qkv_bias)
        else:
            named = zip(names.qkv, sizes, strict=False)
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
        scales = (K_SCALES, V_SCALES) if kv_scales else ()
        self.stored_scales = [parameters.scale(*aliases) for aliases in scales]
        self.values = range(head_dim, 2 * head_dim)  # a cache entry is [key | value]
        self.heads = (
            None
            if sinks or position_bias
            else AttentionSpec(len(own), len(own_kv), head_dim, self.values, self.soft_cap, causal)
        )
        entry = (len(own_kv), 2 * head_dim)
        self.state = PagedState(
            parameters.prefix, entry, window, own_kv.start, keys_and_values=True
        )
        self.states = [self.state]
        self.working_width = 3 * sum(self.split_sizes[:2]) * head_dim

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, cache = self.ops, batch.caches[self.state.name]
        qkv = self.qkv_proj(x).unflatten(1, (-1, self.head_dim))
        q, k, *rest = qkv.split_with_sizes(self.split_sizes, dim=1)
        v = rest[0] if rest else k
        if self.output_gate:
            q, gates = q[:, 0::2], q[:, 1::2]
        if self.edit_qkv:
            q, k, v = self.edit_qkv((q, k, v), batch)
        y = self.attend(
            ops.prepare_qkv(q, k, v, self._qk_options(cache, batch), batch, cache), batch
        )
        if self.output_gate:
            ops.apply_gate(y, gates, "sigmoid")
        return all_reduce(ops, self.group, self.o_proj(y.flatten(1)))

    def attend(self, q: Tensor, batch: Batch) -> Tensor:
        """To this layer's cache, which has the step's own tokens already."""
        ops, cache = self.ops, batch.caches[self.state.name]
        k_scale, v_scale = self._kv_scales(cache)
        args = (q, batch, cache, self.values, self.scale * k_scale, self.state.window)
        if self.sinks:
            attended = ops.attend_with_lse(*args, soft_cap=self.soft_cap, causal=self.causal)
            y = ops.merge_attention(attended, None, self.sinks.value)
        else:
            bias = self.position_bias.value if self.position_bias else None
            y = ops.attend(*args, soft_cap=self.soft_cap, causal=self.causal, bias=bias)
        if batch.images and batch.images.bidirectional:
            for rows, metadata in zip(batch.images.rows, batch.images.metadata, strict=True):
                inputs = (batch.tokens[rows], batch.positions[rows], batch.slots[rows])
                own = Batch(*inputs, {}, attn_metadata=metadata)
                y[rows] = ops.attend(q[rows], own, *args[2:], soft_cap=self.soft_cap, causal=False)
        if v_scale != 1:
            ops.apply_gate(y, self.stored_scales[1].value.expand(*y.shape[:2], 1))
        return y

    def _qk_options(self, cache: PagedCache, batch: Batch) -> QKOptions:
        """It refers to weights, which exist only once the model is loaded."""
        norms, eps, rotary = None, 0.0, self.rotary
        if self.qk_norms:
            q, k = self.qk_norms
            assert isinstance(q, RMSNorm) and isinstance(k, RMSNorm)
            norms, eps = (q.weight.value, k.weight.value), q.eps
        table, interleaved = (rotary.table, rotary.interleaved) if rotary else (None, False)
        positions = batch.rotary_positions
        if batch.images and (offsets := batch.images.rotary_offsets) is not None:
            assert table is not None and positions is not None
            table = table.gather(0, positions[:, None] + offsets)  # with a row for each token
            positions = torch.arange(len(table), dtype=torch.int32, device=table.device)
        return QKOptions(norms, eps, table, interleaved, self._kv_scales(cache), positions)

    def _kv_scales(self, cache: PagedCache) -> tuple[float, float]:
        return self._fp8_scales if self.stored_scales and cache.data.itemsize == 1 else (1.0, 1.0)

    @cached_property
    def _fp8_scales(self) -> tuple[float, float]:
        [k_scale], [v_scale] = (each.host_value.tolist() for each in self.stored_scales)
        if not (0 < k_scale < inf and 0 < v_scale < inf):
            raise ChituError(
                f"{self.state.name}k_scale and v_scale are {k_scale} and {v_scale}, which an FP8 "
                "cache can't use: leave infer.kv_cache_dtype unset"
            )
        return k_scale, v_scale


class SharedKVAttention:
    """Has queries of its own, for the keys and values that an earlier layer has cached."""

    heads = None  # the source speaks for both

    def __init__(
        self,
        parameters: Parameters,
        source: Attention,
        *,
        hidden_size: int,
        num_heads: int,
        q_norm: Norm,
    ) -> None:
        self.source, self.q_norm = source, q_norm
        size, own = num_heads * source.head_dim, source.group.shard(num_heads, source.head_dim)
        self.q_proj = parameters.matrix("q_proj", size, hidden_size).keep_outputs(own)
        self.o_proj = parameters.matrix("o_proj", hidden_size, size).keep_inputs(own)
        self.states: list[PagedState] = []
        self.working_width = 3 * len(own)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        source, ops = self.source, self.source.ops
        q = ops.linear(x, [self.q_proj.value], wanted=batch.wanted)
        q = self.q_norm(q.unflatten(1, (-1, source.head_dim)))
        if source.rotary:
            source.rotary(q[..., : source.rotary.width], batch.positions)
        y = ops.linear(source.attend(q, batch).flatten(1), [self.o_proj.value], wanted=batch.wanted)
        return all_reduce(ops, source.group, y)
