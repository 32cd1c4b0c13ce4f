"""Multi-head latent attention, in three forms of the same mathematics.

A token has one latent c and one rotary key. Head h's key is [K_h c | the rotary key], and its value
is V_h c. Since q · K_h c = K_hᵀ q · c, the up-projections can move from the cache to the queries.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.indexer import TokenIndexer
from chitu.layers.linear import Linear, summed
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Heads, Ops
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import MatrixParameter, Parameters, Shard


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    hidden: int
    heads: int
    query_rank: int | None
    rank: int  # of the latent
    plain: int  # of a query or key head, before its rotary part
    rotary: int
    value: int


class LatentAttention(ABC):
    query: Linear
    out: Linear

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        rotary: Rotary,
        group: Group,
        widths: MLAConfig,
        scale: float,
        eps: float,
        indexer: TokenIndexer | None,
    ) -> None:
        self.ops, self.rotary, self.group, self.scale = ops, rotary, group, scale
        self.indexer = indexer
        self.widths = w = replace(widths, heads=len(group.shard(widths.heads)))
        down = [parameters.matrix("kv_a_proj_with_mqa", w.rank + w.rotary, w.hidden)]
        self.latent_norm = RMSNorm(ops, parameters.under("kv_a_layernorm"), w.rank, eps)
        self.query_norm = None
        if w.query_rank:
            down.append(parameters.matrix("q_a_proj", w.query_rank, w.hidden))
            self.query_norm = RMSNorm(ops, parameters.under("q_a_layernorm"), w.query_rank, eps)
        self.down = Linear(ops, *down)
        self.cached = heads = self.cached_heads()
        self.heads = None if indexer else heads
        holds_latents = heads.values.start == 0  # then every rank has the same one head
        first = 0 if holds_latents else group.shard(widths.heads).start
        shape = (heads.cached, max(heads.key, heads.values.stop))
        self.state = PagedState(parameters.prefix, shape, first_head=first)
        self.states = [self.state, indexer.state] if indexer else [self.state]
        self.working_width = w.heads * (3 * w.rank + 4 * (w.plain + w.rotary) + 2 * w.value)
        self.working_width += indexer.working_width if indexer else 0

        def by_head(module: str, width: int, inputs: int) -> Shard:
            rows = group.shard(widths.heads, width)
            return parameters.cut(module, (widths.heads * width, inputs), rows)

        query = "q_b_proj" if w.query_rank else "q_proj"
        values = group.shard(widths.heads, w.value)
        self.declare(
            parameters,
            by_head(query, w.plain + w.rotary, w.query_rank or w.hidden),
            by_head("kv_b_proj", w.plain + w.value, w.rank),
            parameters.cut("o_proj", (w.hidden, widths.heads * w.value), columns=values),
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        w = self.widths
        latent, key, low = self.down(x).split_with_sizes([w.rank, w.rotary, w.query_rank or 0], 1)
        low = self.query_norm(low) if self.query_norm else x
        q = self.query(low).unflatten(1, (w.heads, -1))
        self.rotary(q[..., -w.rotary :], batch.positions)
        self.rotary(key[:, None], batch.positions)
        self.store(self.latent_norm(latent), key[:, None], batch)
        y = self.attend(q, batch, self.indexer(x, low, batch) if self.indexer else None)
        return summed(self.ops, self.group, self.out(y.flatten(1)))

    @abstractmethod
    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        """Takes this rank's heads of three matrices. `up` has K_h and then V_h, for each head."""

    def cached_heads(self) -> Heads:
        """Latents are the one head's values, and most of its keys."""
        w = self.widths
        return Heads(w.heads, 1, w.rank + w.rotary, range(w.rank))

    def store(self, latent: Tensor, key: Tensor, batch: Batch) -> None:
        cache, rank = batch.caches[self.state.name], self.widths.rank
        self.ops.write_kv(latent[:, None], batch, cache, channel=0)
        self.ops.write_kv(key, batch, cache, channel=rank)

    def attend(self, q: Tensor, batch: Batch, chosen: Tensor | None) -> Tensor:
        how = (batch, batch.caches[self.state.name], self.cached.values, self.scale, None)
        return (
            self.ops.attend(q, *how)
            if chosen is None
            else self.ops.attend_partly(q, *how, chosen).y
        )


class Expanded(LatentAttention):
    """Caches every head's key and value: the least arithmetic, and by far the most memory."""

    def cached_heads(self) -> Heads:
        w, key = self.widths, self.widths.plain + self.widths.rotary
        return Heads(w.heads, w.heads, key, range(key, key + w.value))

    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        self.query, self.up, self.out = (
            Linear(self.ops, _as_it_is(parameters, cut)) for cut in (query, up, out)
        )

    def store(self, latent: Tensor, key: Tensor, batch: Batch) -> None:
        w, cache, values = self.widths, batch.caches[self.state.name], self.cached.values
        k, v = self.up(latent).unflatten(1, (w.heads, -1)).split_with_sizes([w.plain, w.value], 2)
        self.ops.write_kv(k, batch, cache, channel=0)
        self.ops.write_kv(key.expand(-1, w.heads, -1), batch, cache, channel=w.plain)
        self.ops.write_kv(v, batch, cache, channel=values.start)


class Absorbing(LatentAttention):
    """Caches latents, and applies K_hᵀ to each query and V_h to each output."""

    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        w = self.widths
        self.query, self.out = (Linear(self.ops, _as_it_is(parameters, c)) for c in (query, out))
        self.keys, self.values = [], []
        for head in range(w.heads):
            rows = up.rows[head * (w.plain + w.value) :][: w.plain + w.value]
            k, v = replace(up, rows=rows[: w.plain]), replace(up, rows=rows[w.plain :])
            self.keys.append(parameters.made_from(f"keys.{head}", (w.rank, w.plain), [k], torch.t))
            self.values.append(parameters.part(f"values.{head}", v))

    def attend(self, q: Tensor, batch: Batch, chosen: Tensor | None) -> Tensor:
        plain, turned = q.split_with_sizes([self.widths.plain, self.widths.rotary], 2)
        absorbed = self.ops.linear_by_head(plain, [matrix.value for matrix in self.keys])
        y = super().attend(self.ops.concat(absorbed, turned), batch, chosen)
        return self.ops.linear_by_head(y, [matrix.value for matrix in self.values])


class Absorbed(LatentAttention):
    """Multiplies K_hᵀ and V_h into their neighbours at load: fewer products, of larger matrices."""

    def declare(self, parameters: Parameters, query: Shard, up: Shard, out: Shard) -> None:
        w = self.widths

        def fold_query(q: Tensor, up: Tensor) -> Tensor:
            q, up = q.unflatten(0, (w.heads, -1)), up.unflatten(0, (w.heads, -1))
            return torch.cat([up[:, : w.plain].mT @ q[:, : w.plain], q[:, w.plain :]], 1).flatten(
                0, 1
            )

        def fold_out(o: Tensor, up: Tensor) -> Tensor:
            values = up.unflatten(0, (w.heads, -1))[:, w.plain :]
            return torch.einsum("ohv,hvr->ohr", o.unflatten(1, (w.heads, -1)), values).flatten(1)

        shape = (w.heads * (w.rank + w.rotary), len(query.columns))
        self.query = Linear(self.ops, parameters.made_from("query", shape, [query, up], fold_query))
        shape = (w.hidden, w.heads * w.rank)
        self.out = Linear(self.ops, parameters.made_from("out", shape, [out, up], fold_out))


def _as_it_is(parameters: Parameters, cut: Shard) -> MatrixParameter:
    module = cut.name.removeprefix(parameters.prefix).removesuffix(".weight")
    return parameters.part(module, cut)


FORMS: dict[str, type[Expanded | Absorbing | Absorbed]] = {
    "none": Expanded,
    "absorb-without-precomp": Absorbing,
    "absorb": Absorbed,
}
