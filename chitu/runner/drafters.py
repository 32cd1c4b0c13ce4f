"""Drafters for speculative decoding. state.Drafter is their protocol."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chitu.runner.profiler import Profiler
from chitu.runner.state import Draft, Drafter, NextInputs, RequestState, StepBatch

_MIN_NGRAM, _MAX_NGRAM = 2, 8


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
