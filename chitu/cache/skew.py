"""The skew cache: a request gets one contiguous run of pages, for all the tokens it may have."""

import numpy as np

from chitu.cache.paged import PagedCache
from chitu.cache.pool import PagePool
from chitu.protocol.step import Copy, Step


class SkewCache(PagedCache):
    """A run can't share pages, so it starts with a copy of the prefix. It never has to grow."""

    def _lend(
        self, found: list[list[int]], first: list[int], goal: int, most: int, step: Step
    ) -> list[list[int]] | None:
        runs = []
        for pool, sources, skipped in zip(self.pools, found, first, strict=True):
            run = _cheapest_run(pool, pool.pages_for(most) - skipped, sources)
            if run is None:
                return None
            runs.append(run)
        for pool, sources, run in zip(self.pools, found, runs, strict=True):
            step.copies += [Copy(pool.index, *move) for move in zip(sources, run, strict=False)]
            for page in run:
                pool.claim(page)
        return runs


def _cheapest_run(pool: PagePool, length: int, wanted: list[int]) -> list[int] | None:
    """The run of unheld pages that evicts the least: a page costs more the later it was used."""
    if length > pool.available:
        return None
    cost = np.zeros(pool.group.pages)
    cost[list(pool.cached)] = np.arange(1, len(pool.cached) + 1)
    cost[wanted] = len(pool.cached) + 1
    held = np.zeros(pool.group.pages)
    held[list(pool.holders)] = 1
    totals = np.pad(np.stack([cost, held]).cumsum(1), ((0, 0), (1, 0)))
    costs, blocked = totals[:, length:] - totals[:, :-length]
    start = int(np.where(blocked, np.inf, costs).argmin())
    return None if blocked[start] else list(range(start, start + length))
