"""Learns how likely a drafter's drafts are to be accepted, and so how many are worth their cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from chitu.runner.state import RequestState

_LEARNING_RATE = 0.03  # of a grade's rate, for each draft
_MEMORY = 0.95  # of a request's record, from one draft to the next
_PRIOR_DRAFTS = 3.0  # what the record of recent requests counts for in a new one's
_MOST_TRUST, _MOST_CHANCE = 1.2, 0.99
_MARGIN = 1.1  # a round must promise this speed-up, since its costs are only estimates
_PROBING_SHARE = 0.005  # of its time, that a request spends on drafts which are not likely to pay


@dataclass(slots=True)
class _Record:
    accepted: float  # drafts, with the older ones counting for less
    expected: float  # by their grades alone
    next_probe: int = 0  # the request's length at which it may try again
    last_accepted: bool = False  # its latest round had a draft that was
    unverified: Sequence[int] = ()  # the grades of its current drafts

    @property
    def trust(self) -> float:
        return min(self.accepted / self.expected, _MOST_TRUST)

    def add(self, accepted: bool, chance: float) -> None:
        self.accepted = _MEMORY * self.accepted + accepted
        self.expected = _MEMORY * self.expected + chance


class Acceptance:
    """A draft's chance is the rate of its grade, times how its request has done against such rates.

    A grade is what the drafter knows of a draft: its confidence, its depth, or a match's length.
    """

    def __init__(self, rates: Sequence[float]) -> None:
        """`rates` are the first guesses, by grade."""
        self.rates, self.mean_rate = list(rates), sum(rates) / len(rates)
        self._recent = _Record(_PRIOR_DRAFTS, _PRIOR_DRAFTS)  # of all requests
        self._records: WeakKeyDictionary[RequestState, _Record] = WeakKeyDictionary()

    def chances(self, state: RequestState, rates: Sequence[float]) -> list[float]:
        """Those rates, for this request."""
        trust = self._record(state).trust
        return [min(rate * trust, _MOST_CHANCE) for rate in rates]

    def count(self, state: RequestState, grades: Sequence[int], cost: float) -> int:
        """How many drafts of these grades to give it, if each costs so many tokens."""
        count, _ = best_round(self.chances(state, [self.rates[grade] for grade in grades]), cost)
        return count or int(bool(grades) and self.probes(state, self.rates[grades[0]], cost))

    def probes(
        self, state: RequestState, rate: float, cost: float, *, overspent: bool = False
    ) -> bool:
        """Whether to try one draft that is held back only by the request's record.

        While drafting is `overspent`, only a request whose last try succeeded gets another.
        """
        record = self._record(state)
        if overspent and not record.last_accepted:
            return False
        if state.length < record.next_probe or not best_round([rate], cost)[0]:
            return False
        record.next_probe = state.length + int(cost / _PROBING_SHARE)
        return True

    def expect(self, state: RequestState, grades: Sequence[int]) -> None:
        self._record(state).unverified = grades

    def observe(self, state: RequestState, proposed: int, accepted: int) -> None:
        """Does nothing unless the drafts were announced to `expect`."""
        if not (record := self._records.get(state)) or not record.unverified:
            return
        # Drafts behind a rejected one say nothing.
        for index, grade in enumerate(record.unverified[: min(accepted + 1, proposed)]):
            rate, trust, hit = self.rates[grade], record.trust, index < accepted
            learnt = rate + _LEARNING_RATE * trust * (hit - rate * trust)
            self.rates[grade] = min(max(learnt, 1 - _MOST_CHANCE), _MOST_CHANCE)
            self.mean_rate += _LEARNING_RATE * (rate - self.mean_rate)
            record.add(hit, rate)
            self._recent.add(hit, rate)
        record.unverified, record.last_accepted = (), accepted > 0
        if accepted:
            record.next_probe = 0

    def _record(self, state: RequestState) -> _Record:
        if not (record := self._records.get(state)):
            trust = min(self._recent.trust, 1)
            record = self._records[state] = _Record(_PRIOR_DRAFTS * trust, _PRIOR_DRAFTS)
        return record


def best_round(chances: Sequence[float], cost: float) -> tuple[int, float]:
    """The number of drafts that is quickest, if each costs so many tokens, and its speed-up."""
    best, reach, tokens = (0, _MARGIN), 1.0, 1.0
    for count, chance in enumerate(chances, 1):
        reach *= chance
        tokens += reach
        if (speed := tokens / (1 + count * cost)) >= best[1]:
            best = (count, speed)
    return best if cost else (len(chances), tokens)
