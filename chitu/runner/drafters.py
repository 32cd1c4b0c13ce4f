"""Drafters for speculative decoding. state.Drafter is their protocol."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import Span
from chitu.ops.types import PagedCache
from chitu.runner.graph import GraphRunner, InputPatch
from chitu.runner.profiler import Profiler
from chitu.runner.sampler import sample_drafts
from chitu.runner.state import Draft, Drafter, NextInputs, RequestState, StepBatch

_MIN_NGRAM, _MAX_NGRAM = 2, 8
_NO_DRAFT = -2  # equals no sample, not even the -1 of a failed one


class DrafterChain(Drafter):
    """Several drafters as one. A request gets the drafts of the first that has any for it.

    At most one of them may draft on the device.
    """

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        self.needs_hidden_states = any(each.needs_hidden_states for each in drafters)

    def draft_on_device(
        self, batch: StepBatch, hidden: Tensor, sampled: Tensor
    ) -> NextInputs | None:
        for drafter in self._drafters:
            if next_inputs := drafter.draft_on_device(batch, hidden, sampled):
                return next_inputs
        return None

    def needs_host(self, states: Collection[RequestState]) -> bool:
        return any(drafter.needs_host(states) for drafter in self._drafters)

    def draft_on_host(self, states: Sequence[RequestState]) -> dict[RequestState, Draft]:
        drafts: dict[RequestState, Draft] = {}
        for drafter in self._drafters:
            drafts |= drafter.draft_on_host([state for state in states if state not in drafts])
        return drafts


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
        self._max_drafts, self._profiler = max_drafts, profiler
        self._input = hidden = self._device.zeros((max_rows, model.output_width), model.ops.dtype)
        self._graph = GraphRunner(
            model,
            lambda batch: model.forward_mtp(batch, hidden[: len(batch.tokens)]),
            caches,
            max_rows,
            buckets,
        )

    def draft_on_device(self, batch: StepBatch, hidden: Tensor, sampled: Tensor) -> NextInputs:
        with self._profiler.span("drafting", requests=len(batch.spans)):
            return self._draft(batch, hidden, sampled)

    def _draft(self, batch: StepBatch, hidden: Tensor, sampled: Tensor) -> NextInputs:
        model, upload = self._model, self._device.upload
        # Each row pairs its hidden state with the next token, which for some was just sampled.
        rows, newest = upload(np.array(batch.sampled_rows(), np.int64)), sampled.clamp(min=0)
        self._input[: len(hidden)] = hidden
        output = self._graph.run(
            batch.spans,
            batch.tokens(offset=1),
            [state.length - 1 for state in batch.states],
            InputPatch(rows, newest),
            has_prefill=batch.has_prefill,
        )

        sampling = [(s, span.start + span.rows) for s, span, _ in batch if s.num_samples(span)]
        accepted, last = self._verify(sampling, sampled)
        # The host must know the counts now, so it leaves room for every draft to be accepted.
        counts = [min(self._max_drafts, state.draft_room(end + 1)) for state, end in sampling]
        # With the most drafts first, the requests of each round are a prefix.
        order = sorted(range(len(sampling)), key=lambda i: -counts[i])
        index, states = upload(np.array(order, np.int64)), [sampling[i][0] for i in order]
        accepted, last = accepted[index], last[index]
        rounds = max(model.ranks.group("dp").all_gather_int(max(counts, default=0)))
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


class JumpForwardDrafter(Drafter):
    """Drafts the tokens that a request's grammar forces."""

    def needs_host(self, states: Collection[RequestState]) -> bool:
        return any(state.grammar for state in states)

    def draft_on_host(self, states: Sequence[RequestState]) -> dict[RequestState, Draft]:
        return {
            state: Draft(forced, speculative=False)
            for state in states
            if state.grammar and (forced := state.grammar.forced())
        }


class NgramDrafter(Drafter):
    """Finds where a request's latest tokens occurred before, and drafts what followed there."""

    def __init__(self, max_drafts: int, profiler: Profiler) -> None:
        self._max_drafts, self._profiler = max_drafts, profiler

    def needs_host(self, states: Collection[RequestState]) -> bool:
        return bool(states)

    def draft_on_host(self, states: Sequence[RequestState]) -> dict[RequestState, Draft]:
        drafts = {}
        for state in states:
            with self._profiler.span("drafting"):
                limit = min(self._max_drafts, state.draft_room(state.length))
                if limit and (tokens := _continue_ngram(state.tokens, limit)) is not None:
                    drafts[state] = Draft(tokens)
        return drafts


def _continue_ngram(tokens: NDArray[np.int32], limit: int) -> NDArray[np.int32] | None:
    """Up to `limit` tokens that followed the latest of the longest matches of the suffix."""
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while len(ends) and matched < min(_MAX_NGRAM, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _MIN_NGRAM:
        return None
    # A short match is often chance, so it gets few drafts.
    count = limit if matched == _MAX_NGRAM else min(limit, 2 * matched - 3)
    return np.resize(tokens[ends[-1] + 1 :][:count], count)  # repeats them if they run out
