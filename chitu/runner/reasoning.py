"""Follows a reply's reasoning, and says when its budget closes it."""

import codecs
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chitu.protocol.messages import ReasoningBudget

GRACE = 32  # tokens beyond the budget, at most, in which to finish a tag or a character
_PLAIN = b"."  # stands for a token that is no part of either


class _Place(NamedTuple):
    opening: bytes  # what is still to come of that tag
    spent: int = 0  # tokens of reasoning
    tail: bytes = b""  # the latest text, if it may be the start of an end
    broken: bytes = b""  # the start of a character
    closed: int = 0  # tokens of the closing tag that have been forced


class ReasoningWatch:
    """Its answers depend only on the output so far, however that came to be known."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._starts = {end[:size] for end in budget.ends for size in range(len(end))}
        self._read = 0
        self._place: _Place | None = _Place(budget.opening)  # None: there is nothing to close

    def forced(self, output: NDArray[np.int32], known: int) -> int | None:
        """The token that must follow, if any. Those after the first `known` are only drafts."""
        if self._place is None:
            return None
        self._place, self._read = self._walk(self._place, output[self._read : known]), known
        place = self._walk(self._place, output[known:])
        return self._budget.closing[place.closed] if place and self._is_due(place) else None

    def _walk(self, place: _Place | None, tokens: NDArray[np.int32]) -> _Place | None:
        for token in tokens.tolist():
            if place is None:
                break
            place = self._after(place, token)
        return place

    def _is_due(self, place: _Place) -> bool:
        midway = not place.closed and (place.tail or place.broken)
        return not place.opening and place.spent >= self._budget.tokens + (GRACE if midway else 0)

    def _after(self, place: _Place, token: int) -> _Place | None:
        budget = self._budget
        closed = (place.closed + 1) * (
            token == budget.closing[place.closed] and self._is_due(place)
        )
        data = budget.texts.get(token, _PLAIN)
        text = place.tail + b"".join(data.split())
        if place.opening:
            if place.opening.startswith(text):
                return _Place(place.opening[len(text) :])
            if not text.startswith(place.opening):
                return None
        if closed == len(budget.closing) or any(end in text for end in budget.ends):
            return None
        tail = next(text[at:] for at in range(len(text) + 1) if text[at:] in self._starts)
        data = place.broken + data
        _, whole = codecs.utf_8_decode(data, "ignore", False)
        return _Place(b"", place.spent + 1, tail, data[whole:], closed)
