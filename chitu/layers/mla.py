"""Multi-head latent attention (MLA) in three equivalent forms, and sparse attention's indexer.

A token has one latent c and one rotary key. Head h's key is [K_h c | the rotary key], and its value
is V_h c. Since q · K_h c = K_hᵀ q · c, the up-projections can move from the cache to the queries.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.errors import ChituError
from chitu.layers.attention import K_SCALES, V_SCALES
from chitu.layers.linear import Linear, all_reduce
from chitu.layers.norm import LayerNorm, RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionSpec, Batch, PagedCache
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import MatrixParameter, Parameters, Shard


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    hidden_size: int
    num_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    kv_scales: bool = False  # the checkpoint may have scales for an FP8 cache

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


class LatentAttention(ABC):
    """What the three forms share. `self.config` counts only this rank's heads."""

    query: Linear
    out: Linear
    least_kv_scale = 0.0

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        rotary: Rotary,
        group: Group,
        config: MLAConfig,
        scale: float,
        eps: float,
        indexer: "TokenIndexer | None",
    ) -> None:
        self.ops, self.rotary, self.group, self.scale = ops, rotary, group, scale
        self.indexer = indexer
        self.config = c = replace(config, num_heads=len(group.shard(config.num_heads)))
        entry_dim = c.kv_lora_rank + c.qk_rope_head_dim
        down = [parameters.matrix("kv_a_proj_with_mqa", entry_dim, c.hidden_size)]
        self.latent_norm = RMSNorm(ops, parameters.under("kv_a_layernorm"), c.kv_lora_rank, eps)
        self.query_norm = None
        if c.q_lora_rank:
            # First, as the other's rows end within a block of FP8 scales.
            down.insert(0, parameters.matrix("q_a_proj", c.q_lora_rank, c.hidden_size))
            self.query_norm = RMSNorm(ops, parameters.under("q_a_layernorm"), c.q_lora_rank, eps)
        self.down = Linear(ops, *down)
        # A latent is both key and value, so an entry has one scale. Tools measure k_scale and
        # v_scale on the latent and the rotary key, or on the expanded key and value. Either may
        # be the one that covers the rotary key, so this takes the larger.
        self.stored_scale = parameters.scale(*K_SCALES, *V_SCALES) if c.kv_scales else None
        if self.stored_scale:
            self.stored_scale.prepare = lambda scale: scale.clamp(min=self.least_kv_scale)
        self.cached = heads = self.cached_heads()
        self.heads = None if indexer else heads
        holds_latents = heads.values.start == 0  # then every rank has the same one head
        first = 0 if holds_latents else group.shard(config.num_heads).start
        shape = (heads.cached, max(heads.key, heads.values.stop))
        self.state = PagedState(parameters.prefix, shape, first_head=first)
        self.states = [self.state, indexer.state] if indexer else [self.state]
        self.working_width = c.num_heads * (
            3 * c.kv_lora_rank + 4 * c.qk_head_dim + 2 * c.v_head_dim
        )
        self.working_width += indexer.working_width if indexer else 0

        def by_head(module: str, width: int, inputs: int) -> Shard:
            rows = group.shard(config.num_heads, width)
            return parameters.shard(module, (config.num_heads * width, inputs), rows)

        query = "q_b_proj" if c.q_lora_rank else "q_proj"
        out_shape = (c.hidden_size, config.num_heads * c.v_head_dim)
        self.declare(
            parameters,
            by_head(query, c.qk_head_dim, c.q_lora_rank or c.hidden_size),
            by_head("kv_b_proj", c.qk_nope_head_dim + c.v_head_dim, c.kv_lora_rank),
            parameters.shard(
                "o_proj", out_shape, columns=group.shard(config.num_heads, c.v_head_dim)
            ),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        c = self.config
        sizes = [c.q_lora_rank or 0, c.kv_lora_rank, c.qk_rope_head_dim]
        q_lora, latent, key = self.down(x).split_with_sizes(sizes, 1)
        q_lora = self.query_norm(q_lora) if self.query_norm else x
        q = self.query(q_lora).unflatten(1, (c.num_heads, -1))
        self.rotate_and_cache(q[..., -c.qk_rope_head_dim :], latent, key, batch)
        y = self.attend(q, batch, self.indexer(x, q_lora, batch) if self.indexer else None)
        if self.stored_scale and self.kv_scale(batch) != 1:
            self.ops.apply_gate(y, self.stored_scale.value.expand(*y.shape[:2], 1))
        return all_reduce(self.ops, self.group, self.out(y.flatten(1)))

    @abstractmethod
    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        """Takes this rank's heads of three matrices. `up` has K_h and then V_h, for each head."""

    def cached_heads(self) -> AttentionSpec:
        """Latents are the one head's values, and most of its keys."""
        c = self.config
        return AttentionSpec(
            c.num_heads, 1, c.kv_lora_rank + c.qk_rope_head_dim, range(c.kv_lora_rank)
        )

    def kv_scale(self, batch: Batch) -> float:
        """The cache holds entries divided by this, so `attend` gives its result divided too."""
        is_fp8 = batch.caches[self.state.name].data.itemsize == 1
        return self._fp8_scale if is_fp8 else 1.0

    @cached_property
    def _fp8_scale(self) -> float:
        [scale] = self.stored_scale.host_value.tolist() if self.stored_scale else [1.0]
        if not 0 < scale < inf:
            raise ChituError(
                f"the larger of {self.state.name}k_scale and v_scale is {scale}, which an FP8 "
                "cache can't use: leave infer.kv_cache_dtype unset"
            )
        return scale

    def rotate_and_cache(self, q: Tensor, latent: Tensor, key: Tensor, batch: Batch) -> None:
        norm = (self.latent_norm.weight.value, self.latent_norm.eps)
        rotary, cache = (self.rotary.table, self.rotary.interleaved), batch.caches[self.state.name]
        self.ops.prepare_latents(
            q, latent, key, norm, rotary, batch, cache, 1 / self.kv_scale(batch)
        )

    def attend(self, q: Tensor, batch: Batch, topk_indices: Tensor | None) -> Tensor:
        scale = self.scale * self.kv_scale(batch)
        args = (batch, batch.caches[self.state.name], self.cached.values, scale, None)
        if topk_indices is None:
            return self.ops.attend(q, *args)
        return self.ops.attend_with_lse(q, *args, topk_indices).y


class ExpandedMLA(LatentAttention):
    """Caches every head's key and value: the least arithmetic, and by far the most memory."""

    least_kv_scale = 1.0  # a smaller one may be measured on latents, and clip what they expand to

    def cached_heads(self) -> AttentionSpec:
        c, key = self.config, self.config.qk_head_dim
        return AttentionSpec(c.num_heads, c.num_heads, key, range(key, key + c.v_head_dim))

    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        self.query, self.up, self.out = (
            Linear(self.ops, _declare(parameters, shard)) for shard in (query, up, out)
        )

    def rotate_and_cache(self, q: Tensor, latent: Tensor, key: Tensor, batch: Batch) -> None:
        c, cache, values = self.config, batch.caches[self.state.name], self.cached.values
        self.rotary(q, batch.positions)
        self.rotary(key := key[:, None], batch.positions)
        kv = self.up(self.latent_norm(latent)).unflatten(1, (c.num_heads, -1))
        k, v = kv.split_with_sizes([c.qk_nope_head_dim, c.v_head_dim], 2)
        key = key.expand(-1, c.num_heads, -1)
        for part, channel in ((k, 0), (key, c.qk_nope_head_dim), (v, values.start)):
            self.ops.write_kv(part, batch, cache, channel, 1 / self.kv_scale(batch))


class AbsorbedMLA(LatentAttention):
    """Caches latents, and applies K_hᵀ to each query and V_h to each output."""

    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        c = self.config
        self.query, self.out = (
            Linear(self.ops, _declare(parameters, shard)) for shard in (query, out)
        )
        self.keys, self.values = [], []
        nope, per_head = c.qk_nope_head_dim, c.qk_nope_head_dim + c.v_head_dim
        for head in range(c.num_heads):
            rows = up.rows[head * per_head :][:per_head]
            k, v = replace(up, rows=rows[:nope]), replace(up, rows=rows[nope:])
            k_transposed = parameters.made_from(
                f"keys.{head}", (c.kv_lora_rank, nope), [k], torch.t
            )
            self.keys.append(k_transposed)
            self.values.append(parameters.part(f"values.{head}", v))

    def attend(self, q: Tensor, batch: Batch, topk_indices: Tensor | None) -> Tensor:
        keys, values = ([matrix.value for matrix in each] for each in (self.keys, self.values))
        cache, scale = batch.caches[self.state.name], self.scale * self.kv_scale(batch)
        return self.ops.attend_to_latents(q, keys, values, batch, cache, scale, topk_indices)


class PrecomputedMLA(LatentAttention):
    """Multiplies K_hᵀ and V_h into their neighbours at load: fewer products, of larger matrices."""

    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        c, nope = self.config, self.config.qk_nope_head_dim

        def fold_query(q: Tensor, up: Tensor) -> Tensor:
            q, up = q.unflatten(0, (c.num_heads, -1)), up.unflatten(0, (c.num_heads, -1))
            return torch.cat([up[:, :nope].mT @ q[:, :nope], q[:, nope:]], 1).flatten(0, 1)

        def fold_out(o: Tensor, up: Tensor) -> Tensor:
            o, up = o.unflatten(1, (c.num_heads, -1)), up.unflatten(0, (c.num_heads, -1))
            return torch.einsum("ohv,hvr->ohr", o, up[:, nope:]).flatten(1)

        shape = (c.num_heads * (c.kv_lora_rank + c.qk_rope_head_dim), len(query.columns))
        self.query = Linear(self.ops, parameters.made_from("query", shape, [query, up], fold_query))
        shape = (c.hidden_size, c.num_heads * c.kv_lora_rank)
        self.out = Linear(self.ops, parameters.made_from("out", shape, [out, up], fold_out))


def _declare(parameters: Parameters, shard: Shard) -> MatrixParameter:
    module = shard.name.removeprefix(parameters.prefix).removesuffix(".weight")
    return parameters.part(module, shard)


MLA_MODES: dict[str, type[ExpandedMLA | AbsorbedMLA | PrecomputedMLA]] = {  # by infer.mla_absorb
    "none": ExpandedMLA,
    "absorb-without-precomp": AbsorbedMLA,
    "absorb": PrecomputedMLA,
}


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    hidden_size: int
    q_lora_rank: int
    num_heads: int
    head_dim: int
    topk: int  # cache entries that a token attends to


class Indexer:
    """Picks the entries that sparse attention reads. It is replicated, so all ranks pick alike."""

    def __init__(self, ops: Ops, parameters: Parameters, config: IndexerConfig) -> None:
        self.ops, self.config = ops, config
        width = config.num_heads * config.head_dim
        self.query = Linear(ops, parameters.matrix("wq_b", width, config.q_lora_rank))
        weights = parameters.matrix(
            "weights_proj", config.num_heads, config.hidden_size, role="float32"
        )
        self.weights, self.working_width = Linear(ops, weights), width + config.topk

    def queries(self, q_lora: Tensor) -> Tensor:
        return torch.unflatten(self.query(q_lora), 1, (self.config.num_heads, -1))

    def topk(self, q: Tensor, x: Tensor, batch: Batch, keys: PagedCache) -> Tensor:
        return self.ops.indexer_topk(q, self.weights(x), batch, keys, self.config.topk)


class TokenIndexer(Indexer):
    """An indexer that caches a key for each token."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        config: IndexerConfig,
        rotary: Rotary,
        interleaved: bool,
    ) -> None:
        super().__init__(ops, parameters, config)
        self.rotary, self.interleaved = rotary, interleaved
        self.key = Linear(ops, parameters.matrix("wk", config.head_dim, config.hidden_size))
        self.key_norm = LayerNorm(ops, parameters.under("k_norm"), config.head_dim, 1e-6)
        self.state = PagedState(parameters.prefix, (1, config.head_dim))

    def __call__(self, x: Tensor, q_lora: Tensor, batch: Batch) -> Tensor:
        q, key = self.queries(q_lora), self.key_norm(self.key(x))[:, None]
        for each in (q, key):
            rotated = each[..., : self.rotary.width]
            self.ops.rope(rotated, batch.positions, self.rotary.table, self.interleaved)
        self.ops.write_kv(key, batch, cache := batch.caches[self.state.name], channel=0)
        return self.topk(q, x, batch, cache)
