"""Attention to a window of tokens, and to entries that each stand for a group of earlier ones.

One vector is both key and value, for all heads. As it is rotated, an output is rotated back.
"""

from dataclasses import dataclass

from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, all_reduce
from chitu.layers.mla import Indexer, IndexerConfig
from chitu.layers.norm import RMSNorm, WeightlessNorm
from chitu.layers.rotary import Rotary
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionState, Batch, PagedCache, WithHistory
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig:
    hidden_size: int
    num_heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    window: int
    eps: float
    rewind: int  # rows of a step that may be rejected as drafts
    ratio: int  # tokens of a group; 0: there is only the window
    indexer: IndexerConfig | None  # with one, an entry also pools the previous group


class Compressor:
    """Pools each group of `ratio` tokens into one cache entry."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        rotary: Rotary,
        config: CompressedAttentionConfig,
        width: int,
    ) -> None:
        self.ops, self.rotary, self.width, self.ratio = ops, rotary, width, config.ratio
        groups = 2 if config.indexer else 1
        wide, reach = groups * width, groups * config.ratio
        shape, modules = (wide, config.hidden_size), ("wkv", "wgate")
        self.inputs = Linear(ops, *(parameters.matrix(m, *shape, role="plain") for m in modules))
        self.offsets = parameters.vector("ape", config.ratio, wide)
        self.norm = RMSNorm(ops, parameters.under("norm"), width, config.eps)
        # A group lies within a page. So without overlap, only the last token's page is needed.
        window, kept = max(config.window, reach if config.indexer else 2), reach - 1 + config.rewind
        self.pending = PagedState(f"{parameters.prefix}pending", (1, 2 * wide), window, kept=kept)
        self.entries = PagedState(parameters.prefix, (1, width), stride=config.ratio)

    def __call__(self, x: Tensor, batch: Batch) -> PagedCache:
        """The entries, with those that these rows complete."""
        recent = WithHistory(self.inputs(x)[:, None], batch.caches[self.pending.name])
        entry = self.norm(self.ops.compress(recent, self.offsets.value, self.width, batch))[:, None]
        self.ops.write_kv(recent.x, batch, recent.past, channel=0)
        self.rotary(entry[..., -self.rotary.width :], batch.positions, back=self.ratio - 1)
        self.ops.write_kv(entry, batch, entries := batch.caches[self.entries.name], channel=0)
        return entries


class CompressedAttention:
    heads = None

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        rotary: Rotary,
        group: Group,
        config: CompressedAttentionConfig,
    ) -> None:
        self.ops, self.rotary, self.group, self.config = ops, rotary, group, config
        c, matrix = config, parameters.matrix
        self.down = Linear(
            ops,
            matrix("wq_a", c.q_lora_rank, c.hidden_size),
            matrix("wkv", c.head_dim, c.hidden_size),
        )
        self.query_norm = RMSNorm(ops, parameters.under("q_norm"), c.q_lora_rank, c.eps)
        self.entry_norm = RMSNorm(ops, parameters.under("kv_norm"), c.head_dim, c.eps)
        query = matrix("wq_b", c.num_heads * c.head_dim, c.q_lora_rank)
        self.query = Linear(ops, query.keep_outputs(group.shard(c.num_heads, c.head_dim)))
        self.head_norm = WeightlessNorm(ops, c.head_dim, c.eps)
        self.sinks = parameters.vector("attn_sink", c.num_heads, part=group.shard(c.num_heads))
        o_rank, inputs = c.o_groups * c.o_lora_rank, c.num_heads * c.head_dim // c.o_groups
        self.by_group = []
        for g in group.shard(c.o_groups):
            rows = range(g * c.o_lora_rank, (g + 1) * c.o_lora_rank)
            shard = parameters.shard("wo_a", (o_rank, inputs), rows)
            self.by_group.append(parameters.part(f"wo_a.{g}", shard))
        out = matrix("wo_b", c.hidden_size, o_rank)
        self.out = Linear(ops, out.keep_inputs(group.shard(c.o_groups, c.o_lora_rank)))
        self.working_width = 4 * query.shape[0] + 8 * c.head_dim

        self.compressors, self.indexer = [], None  # of the entries, and of their keys
        if c.ratio:
            self.compressors.append(
                Compressor(ops, parameters.under("compressor"), rotary, c, c.head_dim)
            )
        if c.indexer:
            self.indexer = Indexer(ops, parameters.under("indexer"), c.indexer)
            keys = parameters.under("indexer.compressor")
            self.compressors.append(Compressor(ops, keys, rotary, c, c.indexer.head_dim))
            self.working_width += self.indexer.working_width
        self.window = PagedState(parameters.prefix, (1, c.head_dim), c.window)
        self.states = [self.window]
        for compressor in self.compressors:
            self.states += [compressor.pending, compressor.entries]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, c = self.ops, self.config
        q_lora, entry = self.down(x).split_with_sizes([c.q_lora_rank, c.head_dim], 1)
        q_lora, cache = self.query_norm(q_lora), batch.caches[self.window.name]
        q = self._rotated(self.head_norm(self.query(q_lora).unflatten(1, (-1, c.head_dim))), batch)
        entry = self._rotated(self.entry_norm(entry)[:, None], batch)
        ops.write_kv(entry, batch, cache, channel=0)
        local = ops.attend_with_lse(q, batch, cache, range(c.head_dim), c.head_dim**-0.5, c.window)
        compressed = self._attend_compressed(q, x, q_lora, batch) if c.ratio else None
        y = self._rotated(
            ops.merge_attention(local, compressed, self.sinks.value), batch, undo=True
        )
        y = y.flatten(1).unflatten(1, (len(self.by_group), -1))
        y = ops.linear_by_head(y, [matrix.value for matrix in self.by_group])
        return all_reduce(ops, self.group, self.out(y.flatten(1)))

    def _attend_compressed(
        self, q: Tensor, x: Tensor, q_lora: Tensor, batch: Batch
    ) -> AttentionState:
        width, topk = self.config.head_dim, None
        entries, *keys = (compressor(x, batch) for compressor in self.compressors)
        if indexer := self.indexer:
            topk = indexer.topk(self._rotated(indexer.queries(q_lora), batch), x, batch, keys[0])
        return self.ops.attend_with_lse(q, batch, entries, range(width), width**-0.5, None, topk)

    def _rotated(self, x: Tensor, batch: Batch, *, undo: bool = False) -> Tensor:
        self.rotary(x[..., -self.rotary.width :], batch.positions, undo=undo)
        return x
