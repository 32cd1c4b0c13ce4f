"""Keeps one request's grammar from holding up the others. It is the costly one that sits out."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from chitu.protocol.step import StepResult
from chitu.scheduler.job import Job

SPARE = 8  # grammars that stay compiled with no request, as agents repeat their schemas
CHEAP_SECONDS = 0.003  # such masks never sit out
STEP_SECONDS = 0.1  # for all the costlier ones in a step
FADING = 0.8  # a step that was costly is likely to come again soon


@dataclass(slots=True)
class _Entry:
    number: int
    seconds: float | None = None  # that a first step may take; None until it is compiled
    jobs: set[Job] = field(default_factory=set)


class Grammars:
    """Has a grammar compiled when its request is about to be seated, and shares out mask time."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}  # the last to lose a request comes last
        self._compiling: dict[int, _Entry] = {}
        self._orders: dict[int, str | None] = {}
        self._numbers = count()
        self._costs: dict[Job, float] = {}  # what each one's next step may take
        self._spent = 0.0  # on the newcomers of this step

    @property
    def awaited(self) -> bool:
        """Whether steps must go on, if only to hear that a grammar is ready."""
        return bool(self._compiling)

    def ration(self, plan: dict[Job, int]) -> None:
        """Begins a step: takes out the costly jobs whose turn it is not."""
        self._spent = spent = 0.0
        costly = [job for job, cost in self._costs.items() if cost > CHEAP_SECONDS and job in plan]
        for job in sorted(costly, key=attrgetter("served")):
            if spent and spent + self._costs[job] > STEP_SECONDS:
                del plan[job]
            else:
                spent += self._costs[job]

    def admits(self, job: Job, source: str) -> bool:
        """Whether it may be seated in this step."""
        if not (entry := self._entries.get(source)):
            entry = self._entries[source] = _Entry(next(self._numbers))
            self._compiling[entry.number], self._orders[entry.number] = entry, source
        entry.jobs.add(job)
        if entry.seconds is None:
            return False
        if (cost := self._costs.setdefault(job, entry.seconds)) > CHEAP_SECONDS:
            if self._spent and self._spent + cost > STEP_SECONDS:
                return False
            self._spent += cost
        return True

    def take_orders(self) -> dict[int, str | None]:
        orders, self._orders = self._orders, {}
        return orders

    def observe(self, result: StepResult, jobs: Iterable[Job]) -> None:
        for number, seconds in result.compiled.items():
            if entry := self._compiling.pop(number, None):
                entry.seconds = seconds
        for job in jobs if result.grammar_seconds else ():
            if job in self._costs and job.lease.seat in result.grammar_seconds:
                latest = result.grammar_seconds[job.lease.seat]
                self._costs[job] = max(latest, FADING * self._costs[job])

    def release(self, job: Job, source: str) -> None:
        self._costs.pop(job, None)
        if not (entry := self._entries.pop(source, None)):
            return
        entry.jobs.discard(job)
        self._entries[source] = entry
        if not entry.jobs and entry.seconds is None:  # or others would wait for what nobody wants
            self._forget(source)
        unused = [each for each, kept in self._entries.items() if not kept.jobs]
        for each in unused[:-SPARE]:
            self._forget(each)

    def _forget(self, source: str) -> None:
        number = self._entries.pop(source).number
        self._compiling.pop(number, None)
        if self._orders.pop(number, None) is None:  # the runner has heard of it
            self._orders[number] = None
