"""Drafts what followed the last time that a request's latest tokens occurred."""

from collections import OrderedDict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from chitu.protocol.step import DraftCosts
from chitu.runner.drafters.acceptance import Acceptance
from chitu.runner.drafters.chain import DrafterChain
from chitu.runner.state import Draft, Drafter, RequestState

Tokens = NDArray[np.int32]

_MIN_NGRAM, _MAX_NGRAM = 2, 8
_LONG_NGRAM = 6  # a match this long is surer than a draft model, and costs nothing to follow
# That a match goes on for another token, by its length so far.
_RATES = (0.3, 0.45, 0.55, 0.65, 0.72, 0.78, 0.84, 0.88, 0.93)
_USUAL_ROW_COST = 0.1  # where none is measured. It leaves a short match few drafts
_HISTORY_TOKENS = 1 << 16  # of each key's earlier requests
_HISTORIES = 64
_END = np.array([-1], np.int32)  # of a request in a history


class NgramDrafter(DrafterChain):
    """Looks in the request, and in earlier ones that could share its pages. So it never helps one
    API key or cache_salt with another's text, which the time of a reply would give away.

    A request with a long match gets it. Any other goes to the `models` first.
    """

    def __init__(self, max_drafts: int, models: Sequence[Drafter], *, remembers: bool) -> None:
        super().__init__(models)
        self._max_drafts, self._remembers = max_drafts, remembers
        self._acceptance = Acceptance(_RATES)
        self._histories: OrderedDict[tuple[str, ...], Tokens] = OrderedDict()  # by extra keys

    def needs_host(self, states: Collection[RequestState], costs: DraftCosts | None) -> bool:
        return costs is not None

    def draft_on_host(
        self, states: Sequence[RequestState], costs: DraftCosts | None
    ) -> dict[RequestState, Draft]:
        if not costs:
            return {}
        states = [state for state in states if state.slot not in costs.excluded]
        matches = {state: match for state in states if (match := self._match(state))}
        drafts: dict[RequestState, Draft] = {}

        def follow(least: int) -> None:
            for state, (length, following) in matches.items():
                if length >= least and state not in drafts:
                    grades = [
                        min(length - _MIN_NGRAM + i, len(_RATES) - 1) for i in range(len(following))
                    ]
                    if count := self._acceptance.count(state, grades, costs.row or _USUAL_ROW_COST):
                        self._acceptance.expect(state, grades[:count])
                        drafts[state] = Draft(following[:count])

        follow(_LONG_NGRAM)
        drafts |= super().draft_on_host([state for state in states if state not in drafts], costs)
        follow(_MIN_NGRAM)
        return drafts

    def observe(self, state: RequestState, proposed: int, accepted: int) -> None:
        super().observe(state, proposed, accepted)
        self._acceptance.observe(state, proposed, accepted)

    def release(self, state: RequestState) -> None:
        super().release(state)
        if self._remembers:  # a prefix that was cached came with an earlier request
            keys, new = state.request.extra_keys, state.tokens[max(state.cached - _MAX_NGRAM, 0) :]
            history = np.concatenate([self._histories.pop(keys, _END), new, _END])
            self._histories[keys] = history[-_HISTORY_TOKENS:]
            if len(self._histories) > _HISTORIES:
                self._histories.popitem(last=False)

    def forget(self, owner: str) -> None:
        super().forget(owner)
        for keys in [keys for keys in self._histories if keys[0] == owner]:
            del self._histories[keys]

    def _match(self, state: RequestState) -> tuple[int, Tokens] | None:
        """The length of the longest match, and the tokens after it that there is room for."""
        tokens, limit = state.tokens, min(self._max_drafts, state.draft_room(state.length))
        if not limit or len(tokens) < _MIN_NGRAM:
            return None
        length, end = _longest_match(tokens[:-1], tokens)
        following = np.resize(tokens[end : end + limit], limit) if length else _END  # it may loop
        history = self._histories.get(state.request.extra_keys)
        if length < _MAX_NGRAM and history is not None:
            earlier, end = _longest_match(history, tokens)
            if earlier > length:
                length, following = earlier, history[end : end + limit]
                following = following[: np.append(following, _END).argmin()]
        return (length, following) if length and len(following) else None


def _longest_match(text: Tokens, tokens: Tokens) -> tuple[int, int]:
    """The length and the end of the latest of the longest suffixes of `tokens` in `text`, or 0."""
    ends = np.flatnonzero((text[1:] == tokens[-1]) & (text[:-1] == tokens[-2])) + 2
    if not len(ends):
        return 0, 0
    length = _MIN_NGRAM
    while length < min(_MAX_NGRAM, len(tokens)):
        longer = ends[(ends > length) & (text[ends - length - 1] == tokens[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return length, int(ends[-1])
