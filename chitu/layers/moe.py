"""A mixture of experts: route each token, dispatch it, run its experts, and combine them."""

from dataclasses import replace
from functools import partial
from math import ceil

import torch
from torch import Tensor

from chitu.config.schema import Config, InferConfig
from chitu.distributed.group import Ranks
from chitu.errors import ChituError
from chitu.layers.dispatch import AllGather, AllToAll, Dispatcher, run_in_turns
from chitu.layers.linear import GatedMLP, Linear, summed
from chitu.ops.interface import Batch, DPMetadata, Ops, Routing
from chitu.weights.parameters import MatrixParameter, VectorParameter

# MERGED chitu.layers.moe
# A mixture of experts: route each token, dispatch it, run its experts, and combine them.

UNSPLIT_ROWS = 16384  # that one round of an all-to-all is sized for, where prompts are not split


class MixtureOfExperts:
    def __init__(
        self,
        ops: Ops,
        settings: Config,
        ranks: Ranks,
        router: MatrixParameter,
        routing: Routing,
        experts: list[GatedMLP],
        *,
        bias: VectorParameter | None = None,
        fixed: VectorParameter | None = None,
        shared: GatedMLP | None = None,
        shared_gate: MatrixParameter | None = None,
    ) -> None:
        """`experts` are this rank's. `bias` sways the router's choice, and `fixed` makes it for
        each token id. `shared` takes every token, with a weight of 1 or the sigmoid of its gate."""
        infer, (count, hidden) = settings.infer, router.shape
        _check(routing, count)
        if shared and infer.fuse_shared_experts:
            routing, experts, shared = replace(routing, shared=True), [*experts, shared], None
        self.ops, self.ranks, self.bias = ops, ranks, bias
        self.router = Linear(ops, router, *([shared_gate] if shared_gate else []))
        self.count, self.fixed, self.limit = count, fixed, experts[0].limit
        self.routing = replace(routing, balanced=settings.debug.force_moe_balance)
        self.held = ranks.group("ep").shard(count)
        etp = ranks.group("etp")
        self.matrices = [matrix for expert in experts for matrix in expert.split(etp).matrices]
        self.shared = shared and shared.split(ranks.group("tp"))
        self.dispatchers = self._choose_dispatchers(infer)
        self.parts = 2 if infer.moe.two_batch_overlap else 1
        per_slot = 2 * (experts[-1].width + hidden)
        self.working_width = (routing.chosen + 1) * per_slot * infer.dp_size

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, tp = self.ops, self.ranks.group("tp")
        bias = self.bias.value if self.bias else None
        fixed = (batch.tokens, self.fixed.value) if self.fixed else None
        logits, gate = self.router(x).tensor_split([self.count], 1)
        ids, weights = ops.route(logits, bias, self.routing, batch.wanted, fixed)
        if self.routing.shared and gate.shape[1]:
            ops.gate_by(weights[:, -1:], gate)
        if not self.dispatchers:
            y = self._experts(x, ids, weights)
            if self.shared:
                ops.add(self._shared(x, gate), into=y)
            return summed(ops, tp, y)
        y = ops.empty(x.shape)
        ops.on_host(partial(self._dispatch, batch.dp_metadata), x, ids, weights, y)
        if self.shared:
            ops.add(summed(ops, tp, self._shared(x, gate)), into=y)
        return y

    def _shared(self, x: Tensor, gate: Tensor) -> Tensor:
        assert self.shared
        y = self.shared(x)
        if gate.shape[1]:
            self.ops.gate_by(y, gate)
        return y

    def _choose_dispatchers(self, infer: InferConfig) -> list[Dispatcher]:
        """For steps without and with prompt tokens; or none, if tokens simply stay."""
        moe, ranks = infer.moe, self.ranks
        names = [moe.decode_token_dispatcher, moe.prefill_token_dispatcher]
        if infer.dp_size == 1 and not moe.two_batch_overlap and {*names} <= {"auto", "tp"}:
            return []
        pairs = (infer.chunk or infer.longest(UNSPLIT_ROWS)) * infer.dp_size * self.routing.chosen
        room = ceil(moe.prefill_memory_tolerance * pairs / infer.ep_size)
        all_to_all = AllToAll(
            ranks.group("stage"), ranks.group("tp"), self._work, self._loads, room
        )
        special = {"deepep-nl": all_to_all.of_any_size, "deepep-ll": all_to_all.of_fixed_size}
        return [special.get(name, AllGather(ranks.team("stage"), self._work)) for name in names]

    def _dispatch(
        self, dp_metadata: DPMetadata, x: Tensor, ids: Tensor, weights: Tensor, y: Tensor
    ) -> None:
        """A token travels as one row of words: its input, its experts' ids and their weights."""
        tokens = torch.cat([part.view(torch.int32) for part in (x, ids, weights)], 1)
        dispatcher = self.dispatchers[dp_metadata.has_prefill]
        parts = zip(tokens.tensor_split(self.parts), y.tensor_split(self.parts), strict=True)
        run_in_turns(
            [
                dispatcher(*part, [len(range(i, rows, self.parts)) for rows in dp_metadata.rows])
                for i, part in enumerate(parts)
            ]
        )

    def _unpack(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        slots = self.routing.chosen + self.routing.shared
        x, ids, weights = tokens.tensor_split([-2 * slots, -slots], dim=1)
        return x.view(self.ops.dtype), ids.contiguous(), weights.view(torch.float32)

    def _work(self, tokens: Tensor) -> Tensor:
        return self._experts(*self._unpack(tokens))

    def _loads(self, tokens: Tensor) -> Tensor:
        layout = self.ranks.layout
        homes = self._unpack(tokens)[1][:, : self.routing.chosen, None] // len(self.held)
        ranks = torch.arange(layout.stage, device=tokens.device)
        return (homes == ranks * layout.ep // layout.stage).sum(1)

    def _experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        matrices = [matrix.value for matrix in self.matrices]
        return self.ops.experts(x, ids, weights, matrices, self.held, self.limit)


def _check(routing: Routing, count: int) -> None:
    size, uneven = divmod(count, routing.groups)
    reachable = size * min(routing.kept_groups, routing.groups)
    if uneven or routing.chosen > reachable or (size < 2 and reachable < count):
        raise ChituError(
            f"config.json can't choose {routing.chosen} of {count} experts from "
            f"{routing.kept_groups} of {routing.groups} groups"
        )
