"""Attention to a window of tokens, and to entries that each stand for a group of earlier ones.

One vector is both key and value, for all heads. As it is rotated, an output is rotated back.
"""

from dataclasses import dataclass

from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.indexer import Indexer, IndexSizes
from chitu.layers.linear import Linear, summed
from chitu.layers.norm import RMSNorm, WeightlessNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Attended, Batch, Ops, PagedCache, Recent
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class CompressedSizes:
    hidden: int
    heads: int
    width: int
    query_rank: int
    out_groups: int
    out_rank: int
    window: int
    eps: float
    rewind: int  # rows of a step that may be taken back
    ratio: int  # tokens of a group; 0: there is only the window
    index: IndexSizes | None  # with an indexer, each entry also pools the group before its own


class Compressor:
    def __init__(
        self, ops: Ops, parameters: Parameters, rotary: Rotary, sizes: CompressedSizes, width: int
    ) -> None:
        self.ops, self.rotary, self.width, self.ratio = ops, rotary, width, sizes.ratio
        groups = 2 if sizes.index else 1
        wide, reach = groups * width, groups * sizes.ratio
        self.inputs = Linear(
            ops, *(parameters.matrix(n, wide, sizes.hidden, role="plain") for n in ("wkv", "wgate"))
        )
        self.offsets = parameters.vector("ape", sizes.ratio, wide)
        self.norm = RMSNorm(ops, parameters.under("norm"), width, sizes.eps)
        # A group lies within a page. So a lone one needs only the last token's page in sight.
        window, kept = max(sizes.window, reach if sizes.index else 2), reach - 1 + sizes.rewind
        self.pending = PagedState(f"{parameters.prefix}pending", (1, 2 * wide), window, kept=kept)
        self.entries = PagedState(parameters.prefix, (1, width), stride=sizes.ratio)

    def __call__(self, x: Tensor, batch: Batch) -> PagedCache:
        """The entries, with those that these rows complete."""
        recent = Recent(self.inputs(x)[:, None], batch.caches[self.pending.name])
        entry = self.norm(self.ops.compress(recent, self.offsets.value, self.width, batch))[:, None]
        self.ops.write_kv(recent.x, batch, recent.past, channel=0)
        self.rotary(entry[..., -self.rotary.width :], batch.positions, back=self.ratio - 1)
        self.ops.write_kv(entry, batch, entries := batch.caches[self.entries.name], channel=0)
        return entries


class CompressedAttention:
    heads = None

    def __init__(
        self, ops: Ops, parameters: Parameters, rotary: Rotary, group: Group, sizes: CompressedSizes
    ) -> None:
        self.ops, self.rotary, self.group, self.sizes = ops, rotary, group, sizes
        s, matrix = sizes, parameters.matrix
        self.down = Linear(
            ops, matrix("wq_a", s.query_rank, s.hidden), matrix("wkv", s.width, s.hidden)
        )
        self.query_norm = RMSNorm(ops, parameters.under("q_norm"), s.query_rank, s.eps)
        self.entry_norm = RMSNorm(ops, parameters.under("kv_norm"), s.width, s.eps)
        query = matrix("wq_b", s.heads * s.width, s.query_rank)
        self.query = Linear(ops, query.keep_outputs(group.shard(s.heads, s.width)))
        self.head_norm = WeightlessNorm(ops, s.width, s.eps)
        self.sinks = parameters.vector("attn_sink", s.heads, part=group.shard(s.heads))
        ranks, inputs = s.out_groups * s.out_rank, s.heads * s.width // s.out_groups
        self.by_group = []
        for g in group.shard(s.out_groups):
            rows = range(g * s.out_rank, (g + 1) * s.out_rank)
            cut = parameters.cut("wo_a", (ranks, inputs), rows)
            self.by_group.append(parameters.part(f"wo_a.{g}", cut))
        out = matrix("wo_b", s.hidden, ranks).keep_inputs(group.shard(s.out_groups, s.out_rank))
        self.out = Linear(ops, out)
        self.working_width = 4 * query.shape[0] + 8 * s.width

        self.compressors, self.indexer = [], None  # of the entries, and of their keys
        if s.ratio:
            self.compressors.append(
                Compressor(ops, parameters.under("compressor"), rotary, s, s.width)
            )
        if s.index:
            self.indexer = Indexer(ops, parameters.under("indexer"), s.index)
            keys = parameters.under("indexer.compressor")
            self.compressors.append(Compressor(ops, keys, rotary, s, s.index.width))
            self.working_width += self.indexer.working_width
        self.window = PagedState(parameters.prefix, (1, s.width), s.window)
        self.states = [self.window]
        self.states += [
            state for each in self.compressors for state in (each.pending, each.entries)
        ]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, s = self.ops, self.sizes
        low, entry = self.down(x).split_with_sizes([s.query_rank, s.width], 1)
        low, near = self.query_norm(low), batch.caches[self.window.name]
        q = self._rotated(self.head_norm(self.query(low).unflatten(1, (-1, s.width))), batch)
        ops.write_kv(self._rotated(self.entry_norm(entry)[:, None], batch), batch, near, channel=0)
        own = ops.attend_partly(q, batch, near, range(s.width), s.width**-0.5, s.window)
        far = self._attend_far(q, x, low, batch) if s.ratio else None
        y = self._rotated(ops.merge(own, far, self.sinks.value), batch, undo=True)
        y = y.flatten(1).unflatten(1, (len(self.by_group), -1))
        y = ops.linear_by_head(y, [matrix.value for matrix in self.by_group])
        return summed(ops, self.group, self.out(y.flatten(1)))

    def _attend_far(self, q: Tensor, x: Tensor, low: Tensor, batch: Batch) -> Attended:
        width, chosen = self.sizes.width, None
        entries, *keys = (compressor(x, batch) for compressor in self.compressors)
        if indexer := self.indexer:
            chosen = indexer.choose(self._rotated(indexer.queries(low), batch), x, batch, keys[0])
        return self.ops.attend_partly(q, batch, entries, range(width), width**-0.5, None, chosen)

    def _rotated(self, x: Tensor, batch: Batch, *, undo: bool = False) -> Tensor:
        self.rotary(x[..., -self.rotary.width :], batch.positions, undo=undo)
        return x
