"""Policies order the requests that want prompt tokens computed. docs/scheduling.md has them all.

A policy gives each job a key, and the lowest goes first. It sees the jobs in order of arrival."""

import heapq
import random
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import entry_points
from operator import attrgetter

import numpy as np

from chitu.errors import ChituError
from chitu.scheduler.block_manager import ABSENT, Node
from chitu.scheduler.sequence import Job

# MERGED chitu.scheduler.policies
# Policies order the requests that want prompt tokens computed. docs/scheduling.md has them all.
#
# A policy gives each job a key, and the lowest goes first. It sees the jobs in order of arrival.

Policy = Callable[[Sequence[Job], float], Sequence[float]]  # (jobs, now) -> a key for each

ENTRY_POINTS = "chitu.policies"
SECONDS_PER_TOKEN = 1e-3  # that a deadline allows


def fcfs(jobs: Sequence[Job], now: float) -> Sequence[float]:
    return range(len(jobs))


def request_preset(jobs: Sequence[Job], now: float) -> list[float]:
    return [-job.request.priority for job in jobs]


def prefill_first(jobs: Sequence[Job], now: float) -> list[float]:
    return [job.generated > 0 for job in jobs]


def stride(jobs: Sequence[Job], now: float) -> list[float]:
    return [-job.request.priority * (now - job.served) for job in jobs]


def deadline(jobs: Sequence[Job], now: float) -> list[float]:
    return [job.arrival + job.most * SECONDS_PER_TOKEN for job in jobs]


def prefix_align(jobs: Sequence[Job], now: float) -> list[float]:
    """Prompts as long as the oldest one's, within a factor of two, and then the next nearest."""
    size = len(jobs[0].request.prompt).bit_length()
    return [abs(len(job.request.prompt).bit_length() - size) for job in jobs]


def lpm(jobs: Sequence[Job], now: float) -> list[float]:
    return [-_cached_pages(job) for job in jobs]


def dfs_weight(jobs: Sequence[Job], now: float) -> list[float]:
    """Depth first over the cached prefixes, and at each fork the branch with the most jobs."""
    ends: dict[Node | None, list[int]] = {}  # jobs by the last cached node of their path
    for index, job in enumerate(jobs):
        pages = _cached_pages(job)
        ends.setdefault(job.lease.path[pages - 1] if pages else None, []).append(index)
    weights: dict[Node | None, int] = {}
    branches: dict[Node | None, list[Node]] = {}
    for node, indexes in ends.items():
        while node and node.parent:
            above = node.parent if node.parent.parent else None  # None stands for the root
            if node not in weights:
                branches.setdefault(above, []).append(node)
            weights[node] = weights.get(node, 0) + len(indexes)
            node = above
    keys = [0.0] * len(jobs)
    stack: list[Node | None] = [None]
    visited = 0
    while stack:  # visits in the reverse of the order wanted
        node = stack.pop()
        visited += 1
        for index in ends.get(node, ()):
            keys[index] = -visited
        stack += sorted(branches.get(node, ()), key=lambda branch: -weights[branch])
    return keys


def shuffled(seed: int) -> Policy:
    generator = random.Random(seed)
    return lambda jobs, now: [generator.random() for _ in jobs]


def _cached_pages(job: Job) -> int:
    # Eviction takes a prefix from its end, so the cached pages come first.
    return bisect_left(job.lease.path, True, key=lambda node: max(node.pages) == ABSENT)


def load_policies(names: str, seed: int) -> list[Policy]:
    """The policies of a comma-separated list: ours, or those that installed packages register."""
    ours: dict[str, Policy] = {
        "fcfs": fcfs,
        "request_preset": request_preset,
        "prefill_first": prefill_first,
        "stride": stride,
        "deadline": deadline,
        "prefix_align": prefix_align,
        "lpm": lpm,
        "dfs-weight": dfs_weight,
        "random": shuffled(seed),
    }
    return [
        ours.get(name) or _plug_in(name, list(ours)) for name in map(str.strip, names.split(","))
    ]


def _plug_in(name: str, ours: list[str]) -> Policy:
    theirs = entry_points(group=ENTRY_POINTS)
    if name not in theirs.names:
        known = ", ".join([*ours, *sorted(theirs.names)])
        raise ChituError(f"scheduler.type: there is no policy {name!r}; choose among {known}")
    try:
        policy: Policy = theirs[name].load()
    except Exception as error:
        raise ChituError(f"the policy {name} ({theirs[name].value}) fails: {error!r}") from None
    return policy


# MERGED chitu.scheduler.queue
# The waiting requests, in the order of the chained policies, with none left to starve.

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
