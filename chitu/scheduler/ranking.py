"""Chains policies into one order, and keeps any of them from starving a request."""

from collections.abc import Iterator

import numpy as np

from chitu.scheduler.job import Job
from chitu.scheduler.policies import Policy


class Ranking:
    """A job that has been passed over for `max_wait` seconds goes first, at every other turn.

    Only every other: under overload all jobs are overdue, and priorities should still count.
    """

    def __init__(self, policies: list[Policy], max_wait: float) -> None:
        self._policies, self._max_wait = policies, max_wait
        self._overdue: Job | None = None  # the one that was last put first
        self._owes_turn = True

    def order(self, jobs: list[Job], now: float) -> Iterator[Job]:
        """`jobs` are in order of arrival, which also breaks ties."""
        self._overdue = None
        if len(jobs) < 2:
            yield from jobs
            return
        keys = [np.array(policy(jobs, now), np.float64) for policy in reversed(self._policies)]
        if self._owes_turn:
            served = [job.served for job in jobs]
            if now - min(served) > self._max_wait:
                self._overdue = jobs[served.index(min(served))]
                yield self._overdue
        for index in np.lexsort(keys):
            if jobs[index] is not self._overdue:
                yield jobs[index]

    def note_served(self, jobs: list[Job]) -> None:
        """These were given tokens, in the last order."""
        if jobs:
            self._owes_turn = self._overdue not in jobs
