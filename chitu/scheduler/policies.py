"""Policies order the requests that want prompt tokens computed. docs/scheduling.md has them all.

A policy gives each job a key, and the lowest goes first. It sees the jobs in order of arrival.
"""

import random
from bisect import bisect_left
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points

from chitu.cache.prefix import ABSENT, Node
from chitu.errors import ChituError
from chitu.scheduler.job import Job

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
