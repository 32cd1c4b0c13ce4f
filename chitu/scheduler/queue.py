"""The waiting requests, in the order of the chained policies, with none left to starve."""

import heapq
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from chitu.scheduler.job import Job
from chitu.scheduler.policies import Policy

DEPTH = 64  # waiting jobs that a step may look at
REFRESH_SECONDS = 1.0  # keys may change with time, and with what is cached


class Queue:
    """A job that has been passed over for `max_wait` seconds goes first, at every other turn.

    Only every other: under overload all jobs are overdue, and priorities should still count.

    Ranking a long queue at every step would cost more than the step. So a step ranks only the
    front: the best jobs and the longest waiting at the last full ranking, and arrivals since.
    """

    def __init__(self, policies: list[Policy], max_wait: float) -> None:
        self._policies, self._max_wait = policies, max_wait
        self._waiting: dict[Job, None] = {}
        self._front: dict[Job, None] = {}
        self._reach = DEPTH  # departures that the front stays right for; it grows with the queue
        self._departures = 0  # since the last full ranking
        self._ranked_at = 0.0
        self._overdue: Job | None = None
        self._owes_turn = True

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, job: Job) -> None:
        self._waiting[job] = self._front[job] = None

    def discard(self, job: Job) -> None:
        self._departures += job in self._front
        self._waiting.pop(job, None)
        self._front.pop(job, None)

    def order(self, running: list[Job], now: float, *, admitting: bool) -> Iterator[Job]:
        """These running jobs and, if `admitting`, the best waiting ones, all in one order."""
        worn = self._departures > self._reach or len(self._front) > 4 * self._reach
        if admitting and (worn or now > self._ranked_at + REFRESH_SECONDS):
            self._refresh(now)
        jobs = self._rank([*running, *(self._front if admitting else ())], now)
        if self._overdue not in running:  # or else it keeps its turns until its prompt is done
            neglected = min(jobs, key=attrgetter("served"), default=None)
            overdue = neglected and now - neglected.served > self._max_wait
            self._overdue = neglected if overdue else None
        if self._overdue and self._owes_turn:
            yield jobs.pop(jobs.index(self._overdue))
        looked_at = 0
        for job in jobs:
            waiting = job in self._waiting
            looked_at += waiting
            if not waiting or looked_at <= DEPTH:
                yield job

    def note_served(self, jobs: list[Job]) -> None:
        """These were given tokens, from the last order."""
        if jobs:
            self._owes_turn = self._overdue not in jobs

    def _refresh(self, now: float) -> None:
        jobs = list(self._waiting)
        self._reach = max(DEPTH, len(jobs) // 32)
        if len(jobs) > self._reach + DEPTH:
            neglected = heapq.nsmallest(DEPTH // 2, jobs, key=attrgetter("served"))
            jobs = self._rank(jobs, now)[: self._reach + DEPTH] + neglected
        self._front, self._departures, self._ranked_at = dict.fromkeys(jobs), 0, now

    def _rank(self, jobs: list[Job], now: float) -> list[Job]:
        if len(jobs) < 2:
            return jobs
        jobs.sort(key=attrgetter("number"))  # the sort below is stable, so arrival breaks ties
        keys = [np.array(policy(jobs, now), np.float64) for policy in reversed(self._policies)]
        return [jobs[index] for index in np.lexsort(keys).tolist()]
