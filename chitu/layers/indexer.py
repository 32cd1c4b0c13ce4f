"""Sparse attention's indexer: small keys that say which entries a token attends to.

Every rank has all of it, so all make the same choice.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from chitu.layers.linear import Linear
from chitu.layers.norm import LayerNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Ops, PagedCache
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class IndexSizes:
    hidden: int
    query_rank: int
    heads: int
    width: int
    most: int  # entries that a token attends to


class Indexer:
    """The side of the queries."""

    def __init__(self, ops: Ops, parameters: Parameters, sizes: IndexSizes) -> None:
        self.ops, self.sizes = ops, sizes
        width = sizes.heads * sizes.width
        self.query = Linear(ops, parameters.matrix("wq_b", width, sizes.query_rank))
        weights = parameters.matrix("weights_proj", sizes.heads, sizes.hidden, role="router")
        self.weights, self.working_width = Linear(ops, weights), width + sizes.most

    def queries(self, low: Tensor) -> Tensor:
        return torch.unflatten(self.query(low), 1, (self.sizes.heads, -1))

    def choose(self, q: Tensor, x: Tensor, batch: Batch, keys: PagedCache) -> Tensor:
        return self.ops.indexer_topk(q, self.weights(x), batch, keys, self.sizes.most)


class TokenIndexer(Indexer):
    """With a key for each token."""

    def __init__(
        self, ops: Ops, parameters: Parameters, sizes: IndexSizes, rotary: Rotary, interleaved: bool
    ) -> None:
        super().__init__(ops, parameters, sizes)
        self.rotary, self.interleaved = rotary, interleaved
        self.key = Linear(ops, parameters.matrix("wk", sizes.width, sizes.hidden))
        self.key_norm = LayerNorm(ops, parameters.under("k_norm"), sizes.width, 1e-6)
        self.state = PagedState(parameters.prefix, (1, sizes.width))

    def __call__(self, x: Tensor, low: Tensor, batch: Batch) -> Tensor:
        q, key = self.queries(low), self.key_norm(self.key(x))[:, None]
        for each in (q, key):
            turned = each[..., : self.rotary.width]
            self.ops.rope(turned, batch.positions, self.rotary.table, self.interleaved)
        self.ops.write_kv(key, batch, cache := batch.caches[self.state.name], channel=0)
        return self.choose(q, x, batch, cache)
