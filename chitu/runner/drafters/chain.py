"""Combines drafters, and drafts what a grammar forces."""

from collections.abc import Collection, Sequence

from torch import Tensor

from chitu.protocol.step import DraftCosts
from chitu.runner.state import Draft, Drafter, NextInputs, RequestState, StepBatch


class DrafterChain(Drafter):
    """Several drafters as one. A request gets the drafts of the first that has any for it.

    At most one of them may draft on the device.
    """

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self._drafters = drafters
        self.needs_hidden_states = any(each.needs_hidden_states for each in drafters)

    def draft_on_device(
        self, batch: StepBatch, hidden: Tensor, sampled: Tensor, costs: DraftCosts | None
    ) -> NextInputs | None:
        for drafter in self._drafters:
            if next_inputs := drafter.draft_on_device(batch, hidden, sampled, costs):
                return next_inputs
        return None

    def needs_host(self, states: Collection[RequestState], costs: DraftCosts | None) -> bool:
        return any(drafter.needs_host(states, costs) for drafter in self._drafters)

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        drafts: dict[RequestState, Draft] = {}
        for drafter in self._drafters:
            drafts |= drafter.draft_on_host([s for s in states if s not in drafts], costs)
        return drafts

    def observe(self, state: RequestState, proposed: int, accepted: int) -> None:
        for drafter in self._drafters:
            drafter.observe(state, proposed, accepted)

    def release(self, state: RequestState) -> None:
        for drafter in self._drafters:
            drafter.release(state)

    def forget(self, owner: str) -> None:
        for drafter in self._drafters:
            drafter.forget(owner)

    def load_some(self, decoding: int) -> bool:
        return all(drafter.load_some(decoding) for drafter in self._drafters)

    def take_passes(self) -> int:
        return sum(drafter.take_passes() for drafter in self._drafters)


class JumpForwardDrafter(Drafter):
    """Drafts the tokens that a request's grammar forces."""

    def needs_host(self, states: Collection[RequestState], costs: DraftCosts | None) -> bool:
        return any(state.grammar for state in states)

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        return {
            state: Draft(forced, speculative=False)
            for state in states
            if state.grammar and (forced := state.grammar.forced())
        }
