"""A mixture of experts: route each token, dispatch it, run its experts, and combine the results.

A token dispatcher is a generator that yields while its data is in transit, so that another
micro-batch can compute. All dispatchers sum in rank order, so they give the same bits.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil

import torch
from torch import Tensor

from chitu.config.schema import Config, InferConfig
from chitu.distributed.group import Group, Ranks, ShardGroup, sum_in_rank_order
from chitu.errors import ChituError
from chitu.layers.linear import Linear, all_reduce
from chitu.layers.mlp import MLP
from chitu.ops.reference import Ops
from chitu.ops.types import Batch, DPMetadata, Routing
from chitu.weights.parameters import MatrixParameter, VectorParameter

_UNCHUNKED_TOKENS = 16384  # that one round of an all-to-all is sized for, without chunked prefill

_RunExperts = Callable[[Tensor], Tensor]  # packed tokens -> this rank's part of their outputs
# Takes packed tokens, the output buffer, and each data-parallel rank's number of tokens.
_Dispatcher = Callable[[Tensor, Tensor, Sequence[int]], Iterator[None]]


class FusedMoE:
    def __init__(
        self,
        ops: Ops,
        settings: Config,
        ranks: Ranks,
        router: MatrixParameter,
        routing: Routing,
        experts: list[MLP],
        *,
        bias: VectorParameter | None = None,
        hash_table: VectorParameter | None = None,
        expert_scales: VectorParameter | None = None,
        shared: MLP | None = None,
        shared_gate: MatrixParameter | None = None,
    ) -> None:
        """`experts` are this rank's. `bias` corrects the router's scores when it picks experts.

        `hash_table` gives each token id its experts, and `expert_scales` each expert's weight a
        factor. `shared` takes every token, with a weight of 1 or the sigmoid of `shared_gate`.
        """
        infer, (count, hidden) = settings.infer, router.shape
        _check_routing(routing, count)
        if shared and infer.fuse_shared_experts:
            routing, experts, shared = replace(routing, shared=True), [*experts, shared], None
        self.ops, self.ranks, self.bias = ops, ranks, bias
        self.router = Linear(ops, router, *([shared_gate] if shared_gate else []))
        self.num_experts, self.hash_table, self.expert_scales = count, hash_table, expert_scales
        self.limit, self.activation = experts[0].limit, experts[0].activation
        self.gated = len(experts[0].matrices) == 3
        self.routing = replace(routing, balanced=settings.debug.force_moe_balance)
        self.local_experts = ranks.group("ep").shard(count)
        etp = ranks.group("etp")
        self.matrices = [matrix for expert in experts for matrix in expert.shard(etp).matrices]
        self.shared = shared and shared.shard(ranks.group("tp"))
        self.dispatchers = self._choose_dispatchers(infer)
        self.micro_batches = 2 if infer.moe.two_batch_overlap else 1
        per_slot = 2 * (experts[-1].intermediate_size + hidden)
        self.working_width = (routing.chosen + 1) * per_slot * infer.dp_size

    def __call__(self, x: Tensor, batch: Batch, router_input: Tensor | None = None) -> Tensor:
        ops, tp = self.ops, self.ranks.group("tp")
        bias = self.bias.value if self.bias else None
        hashed = (batch.tokens, self.hash_table.value) if self.hash_table else None
        scales = self.expert_scales.value if self.expert_scales else None
        logits = self.router(x if router_input is None else router_input)
        logits, gate = logits.tensor_split([self.num_experts], 1)
        ids, weights = ops.route(logits, bias, self.routing, batch.wanted, hashed, scales)
        if self.routing.shared and gate.shape[1]:
            ops.apply_gate(weights[:, -1:], gate, "sigmoid")
        if not self.dispatchers:
            y = self._experts(x, ids, weights)
            if self.shared:
                ops.add(self._shared(x, gate), into=y)
            return all_reduce(ops, tp, y)
        y = ops.empty(x.shape)
        ops.on_host(partial(self._dispatch, batch.dp_metadata), x, ids, weights, y)
        if self.shared:
            ops.add(all_reduce(ops, tp, self._shared(x, gate)), into=y)
        return y

    def _shared(self, x: Tensor, gate: Tensor) -> Tensor:
        assert self.shared
        y = self.shared(x)
        if gate.shape[1]:
            self.ops.apply_gate(y, gate, "sigmoid")
        return y

    def _choose_dispatchers(self, infer: InferConfig) -> list[_Dispatcher]:
        """For decode and for prefill; or none, if an all-reduce is enough."""
        moe, ranks = infer.moe, self.ranks
        names = [moe.decode_token_dispatcher, moe.prefill_token_dispatcher]
        if infer.dp_size == 1 and not moe.two_batch_overlap and {*names} <= {"auto", "tp"}:
            return []
        pairs = (
            (infer.chunk or infer.longest(_UNCHUNKED_TOKENS)) * infer.dp_size * self.routing.chosen
        )
        max_pairs = ceil(moe.prefill_memory_tolerance * pairs / infer.ep_size)
        all_to_all = _AllToAllDispatcher(
            ranks.group("stage"), ranks.group("tp"), self._run_packed, self._loads, max_pairs
        )
        special = {"deepep-nl": all_to_all.dynamic, "deepep-ll": all_to_all.static}
        return [
            special.get(name, _AllGatherDispatcher(ranks.shard_group("stage"), self._run_packed))
            for name in names
        ]

    def _dispatch(
        self, dp_metadata: DPMetadata, x: Tensor, ids: Tensor, weights: Tensor, y: Tensor
    ) -> None:
        """A packed token is one row of int32: its input, its experts' ids and their weights."""
        tokens = torch.cat([part.view(torch.int32) for part in (x, ids, weights)], 1)
        dispatcher = self.dispatchers[dp_metadata.has_prefill]
        parts = zip(
            tokens.tensor_split(self.micro_batches), y.tensor_split(self.micro_batches), strict=True
        )
        _interleave(
            [
                dispatcher(
                    *part, [len(range(i, rows, self.micro_batches)) for rows in dp_metadata.rows]
                )
                for i, part in enumerate(parts)
            ]
        )

    def _unpack(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slots = self.routing.chosen + self.routing.shared
        x, ids, weights = tokens.tensor_split([-2 * slots, -slots], dim=1)
        return x.view(self.ops.dtype), ids.contiguous(), weights.view(torch.float32)

    def _run_packed(self, tokens: Tensor) -> Tensor:
        return self._experts(*self._unpack(tokens))

    def _loads(self, tokens: Tensor) -> Tensor:
        layout = self.ranks.layout
        ep_ranks = self._unpack(tokens)[1][:, : self.routing.chosen, None] // len(
            self.local_experts
        )
        ranks = torch.arange(layout.stage, device=tokens.device)
        return (ep_ranks == ranks * layout.ep // layout.stage).sum(1)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        matrices = [matrix.value for matrix in self.matrices]
        return self.ops.experts(
            x, ids, weights, matrices, self.local_experts, self.limit, self.activation, self.gated
        )


def _check_routing(routing: Routing, count: int) -> None:
    size, uneven = divmod(count, routing.groups)
    reachable = size * min(routing.kept_groups, routing.groups)
    if uneven or routing.chosen > reachable or (size < 2 and reachable < count):
        raise ChituError(
            f"config.json can't choose {routing.chosen} of {count} experts from "
            f"{routing.kept_groups} of {routing.groups} groups"
        )


def _interleave(dispatches: list[Iterator[None]]) -> None:
    while dispatches:
        dispatches = [each for each in dispatches if next(each, False) is None]


@dataclass(frozen=True)
class _AllGatherDispatcher:
    """Every rank sees every token. Without data parallelism it does already, and this is `tp`."""

    shards: ShardGroup
    run_experts: _RunExperts

    def __call__(self, tokens: Tensor, y: Tensor, rows: Sequence[int]) -> Iterator[None]:
        gathered = self.shards.dp.all_gather(tokens, rows)
        yield
        reduced = self.shards.reduce_scatter(self.run_experts(gathered()), rows, into=y)
        yield
        reduced()


@dataclass(frozen=True)
class _AllToAllDispatcher:
    """Sends a token only to the ranks of its experts. TP ranks each send a part."""

    stage: Group
    tp: Group
    run_experts: _RunExperts
    loads: Callable[[Tensor], Tensor]  # [tokens, ranks]: how many of its experts each rank has
    max_pairs: int  # (token, expert) pairs that a rank takes at once

    def dynamic(self, tokens: Tensor, y: Tensor, rows: Sequence[int]) -> Iterator[None]:
        """The ranks exchange sizes first, and send in rounds what exceeds `max_pairs`.

        Reading the sizes synchronises with a GPU, so this is only for prefill.
        """
        own, ranks = self._own(tokens), range(self.stage.size)
        loads = self.loads(own)
        sizes = torch.stack([loads.count_nonzero(0), loads.sum(0)])
        all_sizes = self.stage.all_gather(sizes, [2 for _ in ranks])().cpu()
        recv_counts = all_sizes[0::2, self.stage.index].tolist()
        rounds = ceil(int(all_sizes[1::2].sum(0).max()) / self.max_pairs)

        send_indices = [loads[:, rank].nonzero()[:, 0] for rank in ranks]
        returned: list[list[Tensor]] = [[] for _ in ranks]
        for step in range(rounds):
            parts = [own[each[_part(len(each), step, rounds)]] for each in send_indices]
            counts = [len(range(count)[_part(count, step, rounds)]) for count in recv_counts]
            results = yield from self._round_trip(parts, counts, y.shape[1])
            for pieces, result in zip(returned, results, strict=True):
                pieces.append(result)
        total = y.new_zeros(len(own), y.shape[1])
        for each, pieces in zip(send_indices, returned, strict=True):
            if len(each):
                total[each] += torch.cat(pieces)
        self._join(total, y)

    def static(self, tokens: Tensor, y: Tensor, rows: Sequence[int]) -> Iterator[None]:
        """No shape depends on the routing. Buffers are padded with rows for expert -1."""
        own, ranks = self._own(tokens), self.stage.size
        capacity = 1 << (ceil(max(*rows, 1) / self.tp.size) - 1).bit_length()
        buffers = own.new_full((ranks, capacity, own.shape[1]), -1)
        buffers[:, : len(own)] = torch.where(self.loads(own).T[..., None] > 0, own, -1)
        results = yield from self._round_trip(list(buffers), [capacity] * ranks, y.shape[1])
        total = y.new_empty(len(own), y.shape[1])
        sum_in_rank_order([result[: len(own)] for result in results], into=total)
        self._join(total, y)

    def _round_trip(
        self, parts: list[Tensor], counts: list[int], width: int
    ) -> Generator[None, None, list[Tensor]]:
        exchange = (self.stage.torch_transport or self.stage).exchange  # a group of one has none
        received = exchange(parts, [(count, parts[0].shape[1]) for count in counts])
        yield
        results = self.run_experts(torch.cat(received())).split_with_sizes(counts)
        returned = exchange(results, [(len(part), width) for part in parts])
        yield
        return returned()

    def _own(self, tokens: Tensor) -> Tensor:
        return tokens[_part(len(tokens), self.tp.index, self.tp.size)]

    def _join(self, total: Tensor, y: Tensor) -> None:
        rows = [len(y[_part(len(y), rank, self.tp.size)]) for rank in range(self.tp.size)]
        y.copy_(self.tp.all_gather(total, rows)())


def _part(total: int, index: int, parts: int) -> slice:
    return slice(total * index // parts, total * (index + 1) // parts)
