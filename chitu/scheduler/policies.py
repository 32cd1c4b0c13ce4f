"""The order in which sequences get their prompts computed: the policies, and the waiting queue.

A policy is given sequences in order of arrival, and returns a key for each. The lowest goes first.
"""

import heapq
import random
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from importlib.metadata import entry_points
from operator import attrgetter

import numpy as np

from chitu.errors import ChituError
from chitu.scheduler.block_manager import NO_PAGE, PrefixNode
from chitu.scheduler.sequence import Sequence

Policy = Callable[[list[Sequence], float], Collection[float]]  # (seqs, now) -> a key for each

_ENTRY_POINTS = "chitu.policies"
_SECONDS_PER_TOKEN = 1e-3  # that the deadline policy allows

MAX_CANDIDATES = 64  # waiting sequences that a step may look at
_REFRESH_SECONDS = 1.0  # keys may change with time, and with what is cached


class WaitingQueue:
    """Orders sequences by the policies. Each later policy breaks the ties of those before it.

    A sequence that has not been served for `max_wait` seconds goes first in every other step. Not
    in every step: under overload all are overdue, and priorities should still count.

    Ranking a long queue at every step would cost more than the step. So a step ranks only the
    front: the best sequences and the longest waiting at the last full ranking, and arrivals since.
    """

    def __init__(self, policies: list[Policy], max_wait: float) -> None:
        self._policies, self._max_wait = policies, max_wait
        self._waiting: dict[Sequence, None] = {}
        self._front: dict[Sequence, None] = {}
        self._max_departures = MAX_CANDIDATES  # departures after which the front is ranked again
        self._departures = 0  # since the last full ranking
        self._ranked_at = 0.0
        self._overdue: Sequence | None = None
        self._overdue_goes_first = True

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, seq: Sequence) -> None:
        self._waiting[seq] = self._front[seq] = None

    def discard(self, seq: Sequence) -> None:
        self._departures += seq in self._front
        self._waiting.pop(seq, None)
        self._front.pop(seq, None)

    def order(self, running: list[Sequence], now: float, *, admit: bool) -> Iterator[Sequence]:
        """These running sequences and, if `admit`, the best waiting ones, all in one order."""
        stale = (
            self._departures > self._max_departures or len(self._front) > 4 * self._max_departures
        )
        if admit and (stale or now > self._ranked_at + _REFRESH_SECONDS):
            self._refresh(now)
        seqs = self._rank([*running, *(self._front if admit else ())], now)
        if self._overdue not in running:  # or else it keeps its turns until its prompt is done
            starved = min(seqs, key=attrgetter("served"), default=None)
            overdue = starved and now - starved.served > self._max_wait
            self._overdue = starved if overdue else None
        if self._overdue and self._overdue_goes_first:
            yield seqs.pop(seqs.index(self._overdue))
        looked_at = 0
        for seq in seqs:
            waiting = seq in self._waiting
            looked_at += waiting
            if not waiting or looked_at <= MAX_CANDIDATES:
                yield seq

    def mark_served(self, seqs: Collection[Sequence]) -> None:
        """Records which sequences of the last order were given tokens."""
        if seqs:
            self._overdue_goes_first = self._overdue not in seqs

    def _refresh(self, now: float) -> None:
        seqs = list(self._waiting)
        self._max_departures = max(MAX_CANDIDATES, len(seqs) // 32)
        if len(seqs) > self._max_departures + MAX_CANDIDATES:
            starved = heapq.nsmallest(MAX_CANDIDATES // 2, seqs, key=attrgetter("served"))
            seqs = self._rank(seqs, now)[: self._max_departures + MAX_CANDIDATES] + starved
        self._front, self._departures, self._ranked_at = dict.fromkeys(seqs), 0, now

    def _rank(self, seqs: list[Sequence], now: float) -> list[Sequence]:
        if len(seqs) < 2:
            return seqs
        seqs.sort(
            key=attrgetter("arrival_order")
        )  # the sort below is stable, so arrival breaks ties
        keys = [np.array(policy(seqs, now), np.float64) for policy in reversed(self._policies)]
        return [seqs[index] for index in np.lexsort(keys).tolist()]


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
        "random": _shuffled(seed),
    }
    return [
        ours.get(name) or _load_plugin(name, list(ours))
        for name in map(str.strip, names.split(","))
    ]


def _load_plugin(name: str, ours: list[str]) -> Policy:
    theirs = entry_points(group=_ENTRY_POINTS)
    if name not in theirs.names:
        known = ", ".join([*ours, *sorted(theirs.names)])
        raise ChituError(f"scheduler.type: there is no policy {name!r}; choose among {known}")
    try:
        policy: Policy = theirs[name].load()
    except Exception as error:
        raise ChituError(f"the policy {name} ({theirs[name].value}) fails: {error!r}") from None
    return policy


def fcfs(seqs: list[Sequence], now: float) -> Collection[float]:
    return range(len(seqs))


def request_preset(seqs: list[Sequence], now: float) -> list[float]:
    return [-seq.request.priority for seq in seqs]


def prefill_first(seqs: list[Sequence], now: float) -> list[float]:
    return [seq.generated > 0 for seq in seqs]


def stride(seqs: list[Sequence], now: float) -> list[float]:
    return [-seq.request.priority * (now - seq.served) for seq in seqs]


def deadline(seqs: list[Sequence], now: float) -> list[float]:
    return [seq.arrival + seq.max_len * _SECONDS_PER_TOKEN for seq in seqs]


def prefix_align(seqs: list[Sequence], now: float) -> list[float]:
    """Prompts as long as the oldest one's, within a factor of two, and then the next nearest."""
    size = len(seqs[0].request.prompt).bit_length()
    return [abs(len(seq.request.prompt).bit_length() - size) for seq in seqs]


def lpm(seqs: list[Sequence], now: float) -> list[float]:
    return [-_cached_pages(seq) for seq in seqs]


def dfs_weight(seqs: list[Sequence], now: float) -> list[float]:
    """Depth first over the cached prefixes, and at each fork the branch with the most sequences."""
    ends: dict[PrefixNode | None, list[int]] = {}  # indexes by the last cached node of their path
    for index, seq in enumerate(seqs):
        pages = _cached_pages(seq)
        ends.setdefault(seq.block_table.path[pages - 1] if pages else None, []).append(index)
    weights: dict[PrefixNode | None, int] = {}
    branches: dict[PrefixNode | None, list[PrefixNode]] = {}
    for node, indexes in ends.items():
        while node and node.parent:
            above = node.parent if node.parent.parent else None  # None stands for the root
            if node not in weights:
                branches.setdefault(above, []).append(node)
            weights[node] = weights.get(node, 0) + len(indexes)
            node = above
    keys = [0.0] * len(seqs)
    stack: list[PrefixNode | None] = [None]
    visited = 0
    while stack:  # visits in the reverse of the order wanted
        node = stack.pop()
        visited += 1
        for index in ends.get(node, ()):
            keys[index] = -visited
        stack += sorted(branches.get(node, ()), key=lambda branch: -weights[branch])
    return keys


def _shuffled(seed: int) -> Policy:
    generator = random.Random(seed)
    return lambda seqs, now: [generator.random() for _ in seqs]


def _cached_pages(seq: Sequence) -> int:
    # Eviction takes a prefix from its end, so the cached pages come first.
    return bisect_left(seq.block_table.path, True, key=lambda node: max(node.pages) == NO_PAGE)
