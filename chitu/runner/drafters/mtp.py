"""Drafts with the model's own multi-token prediction layer, without waiting for the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import Span
from chitu.ops.types import PagedCache
from chitu.protocol.step import DraftCosts
from chitu.runner.drafters.acceptance import Acceptance
from chitu.runner.graph import GraphRunner, InputPatch
from chitu.runner.profiler import Profiler
from chitu.runner.sampler import sample_drafts
from chitu.runner.state import Drafter, NextInputs, RequestState, StepBatch

_RATES = (0.85, 0.65, 0.5)  # that a draft is accepted, by its depth
_NO_DRAFT = -2  # equals no sample, not even the -1 of a failed one


class MtpDrafter(Drafter):
    """Runs the MTP layer on every row that the model computes, and then on its own output.

    The KV of its own rows, and of rejected drafts, is overwritten when the true tokens come.
    """

    needs_hidden_states = True

    def __init__(
        self,
        model: Decoder,
        caches: Mapping[str, PagedCache],
        max_rows: int,
        buckets: Sequence[int],
        max_drafts: int,
        profiler: Profiler,
    ) -> None:
        self._model, self._device = model, model.ops.device
        self._profiler = profiler
        self._grades = [min(depth, len(_RATES) - 1) for depth in range(max_drafts)]
        self._acceptance, self._passes = Acceptance(_RATES), 0
        self._input = hidden = self._device.zeros((max_rows, model.output_width), model.ops.dtype)
        self._graph = GraphRunner(
            model,
            lambda batch: model.forward_mtp(batch, hidden[: len(batch.tokens)]),
            caches,
            max_rows,
            buckets,
        )

    def draft_on_device(
        self, batch: StepBatch, hidden: Tensor, sampled: Tensor, costs: DraftCosts | None
    ) -> NextInputs:
        with self._profiler.span("drafting", requests=len(batch.spans)):
            return self._draft(batch, hidden, sampled, costs)

    def observe(self, state: RequestState, proposed: int, accepted: int) -> None:
        self._acceptance.expect(state, self._grades)
        self._acceptance.observe(state, proposed, accepted)

    def take_passes(self) -> int:
        passes, self._passes = self._passes, 0
        return passes

    def _count(self, state: RequestState, end: int, costs: DraftCosts | None, requests: int) -> int:
        """The host must know it now, so it leaves room for every current draft to be accepted."""
        if not costs or state.slot in costs.excluded:
            return 0
        grades = self._grades[: state.draft_room(end + 1)]
        return self._acceptance.count(state, grades, costs.row + costs.forward / requests)

    def _draft(
        self, batch: StepBatch, hidden: Tensor, sampled: Tensor, costs: DraftCosts | None
    ) -> NextInputs:
        model, upload = self._model, self._device.upload
        sampling = [(s, span.start + span.rows) for s, span, _ in batch if s.num_samples(span)]
        counts = [self._count(state, end, costs, len(sampling)) for state, end in sampling]
        # Each row pairs its hidden state with the next token, which for some was just sampled.
        rows, newest = upload(np.array(batch.sampled_rows(), np.int64)), sampled.clamp(min=0)
        self._input[: len(hidden)] = hidden
        output = self._graph.run(
            batch.spans,
            batch.tokens(offset=1),
            [state.length - 1 if any(counts) else len(state.buffer) for state in batch.states],
            InputPatch(rows, newest),
            has_prefill=batch.has_prefill,
        )

        accepted, last = self._verify(sampling, sampled)
        # With the most drafts first, the requests of each round are a prefix.
        order = sorted(range(len(sampling)), key=lambda i: -counts[i])
        index, states = upload(np.array(order, np.int64)), [sampling[i][0] for i in order]
        accepted, last = accepted[index], last[index]
        self._passes = rounds = max(model.ranks.group("dp").all_gather_int(max(counts, default=0)))
        tokens, hidden = newest[last, None].repeat(1, 1 + rounds), output[rows[last]]
        for depth in range(rounds):
            n = sum(count > depth for count in counts)
            if depth:
                self._input[:n] = hidden[:n]
                spans = [Span(s.slot, s.length + depth - 1, 1, shifted=True) for s in states[:n]]
                patch = InputPatch(upload(np.arange(n)), tokens[:n, depth], accepted[:n])
                hidden = self._graph.run(spans, [[0]] * n, patch=patch, has_prefill=False)
            with self._profiler.span("head", rows=n):
                logits = model.logits(hidden[:n])
            tokens[:n, 1 + depth] = sample_drafts(
                model.ops, logits, states[:n], accepted[:n], depth
            )
        return NextInputs(states, tokens, [counts[i] for i in order], accepted)

    def _verify(
        self, sampling: list[tuple[RequestState, int]], sampled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """For each request and the end of its span: how many of its drafts equal their samples,
        and the index in `sampled` of its newest token."""
        counts = np.array([end - state.length + 1 for state, end in sampling], np.int64)
        drafts = np.full((len(sampling), counts.max(initial=1)), _NO_DRAFT, np.int32)
        for row, (state, end) in zip(drafts, sampling, strict=True):
            row[: end - state.length] = state.buffer[state.length : end]
        positions = (counts.cumsum() - counts)[:, None] + np.arange(drafts.shape[1])
        index = self._device.upload(positions.clip(max=len(sampled) - 1))
        matches = sampled[index] == self._device.upload(drafts)
        accepted = matches.cumprod(1).sum(1, dtype=torch.int32)
        return accepted, index[:, 0] + accepted
