"""The scheduler's half of the prefix cache on disk.

A page is written when it enters the prefix cache, and again as it is evicted if the disk has lost
it. A new request with more of its prompt on disk than in memory first has those pages read into the
prefix cache, while other requests go on. It then joins the queue, and finds them there.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from math import inf

from chitu.protocol.cache import root_key
from chitu.protocol.messages import Output
from chitu.protocol.step import DiskPage, KVTransfers, Step, StepResult
from chitu.scheduler.block_manager import NO_SLOT, BlockManager, BlockTable, PrefixNode
from chitu.scheduler.scheduler import Scheduled, Scheduler
from chitu.scheduler.sequence import Sequence

_MAX_LOADS = 4  # at once, since their pages are taken from the running requests
_TRIES = 2  # a damaged file is removed, so a second load stops short of it
_PAGE_SECONDS = 1e-4  # by which a page counts as older than the one before, which it needs


@dataclass
class _Claim:
    seq: Sequence
    tries: int = 0
    load: int = 0  # the number of its load, or 0 while it waits
    end: int = 0  # the position that is being read up to


class DiskSchedulerConnector:
    """A SchedulerConnector, and its block manager's PageListener."""

    def __init__(
        self, manager: BlockManager, on_disk: Callable[[str], bool], max_wait: float
    ) -> None:
        """A request that finds no room to be read into for `max_wait` seconds joins the queue."""
        self.loaded_bytes, self._manager = 0, manager
        self._on_disk, self._max_wait = on_disk, max_wait
        self._claims: dict[int, _Claim] = {}  # by request id
        # Requests in the queue that count on cached pages. Loads could evict those, so they wait.
        self._queued: dict[int, Sequence] = {}
        self._stamps: dict[BlockTable, float] = {}  # when each request came, by the wall clock
        self._next, self._numbers = KVTransfers(), count(1)
        manager.listen(self)

    @property
    def num_loading(self) -> int:
        return len(self._claims)

    @property
    def busy(self) -> bool:
        return self._next != KVTransfers()

    def published(self, table: BlockTable, index: int, group: int, page: int) -> None:
        stamp = self._stamps[table] - index * _PAGE_SECONDS
        self._next.write.append(DiskPage(_name(table.path[index], group), group, page, stamp))

    def evicted(self, node: PrefixNode, group: int, page: int) -> None:
        self._next.write.append(DiskPage(_name(node, group), group, page, time.time()))

    def flushed(self, owner: str) -> None:
        self._next.flush.append(_folder_of(owner))

    def claim(self, seq: Sequence) -> bool:
        self._stamps[seq.block_table] = time.time()
        if seq.needs_prompt_logprobs or _folder_of(seq.request.extra_keys[0]) in self._next.flush:
            return False
        cached = self._manager.cached_length(seq.block_table, seq.num_expected - 1)
        # Behind other loads, even what is in memory now may be gone by its turn.
        if self._stored_length(seq, cached) > cached or (cached and self._claims):
            self._claims[seq.request.id] = _Claim(seq)
        elif cached:
            self._queued[seq.request.id] = seq
        return seq.request.id in self._claims

    def schedule_loads(self, scheduler: Scheduler, step: Step, now: float) -> None:
        loads = sum(claim.load > 0 for claim in self._claims.values())
        self._queued = {key: s for key, s in self._queued.items() if s.block_table.slot == NO_SLOT}
        ahead = max((seq.request.priority for seq in self._queued.values()), default=-inf)
        ready = [c for c in self._claims.values() if not c.load and c.seq.request.priority > ahead]
        may_load = True
        for claim in sorted(ready, key=lambda claim: -claim.seq.request.priority):
            started = self._start(claim, step, may_load=may_load and loads < _MAX_LOADS)
            loads += bool(started)
            overdue = may_load and not loads and now - claim.seq.arrival > self._max_wait
            if started is False or (started is None and overdue):
                self._enqueue(scheduler, claim.seq)
                may_load = False
        if loads or self.busy:
            step.transfers = self._next

    def schedule_saves(self, scheduled: Scheduled, step: Step) -> None:
        if step.transfers or self.busy:
            step.transfers, self._next = self._next, KVTransfers()

    def keeps_pages(self, seq: Sequence, output: Output, result: StepResult) -> bool:
        return False

    def update(self, scheduler: Scheduler, result: StepResult) -> list[Output]:
        ended = result.fetched.keys() | result.fetch_errors.keys()
        for claim in [claim for claim in self._claims.values() if claim.load in ended]:
            seq, failed = claim.seq, claim.load in result.fetch_errors
            if not failed:
                self._manager.commit(seq.block_table, seq.tokens, claim.end)
                self.loaded_bytes += result.fetched[claim.load]
            self._manager.free(seq.block_table)
            self._next.release.append(claim.load)
            claim.load = 0
            if not failed or claim.tries == _TRIES:
                self._enqueue(scheduler, seq)
        return []

    def release(self, seq: Sequence) -> None:
        del self._stamps[seq.block_table]
        self._queued.pop(seq.request.id, None)
        if (claim := self._claims.pop(seq.request.id, None)) and claim.load:
            self._next.release.append(claim.load)

    def _enqueue(self, scheduler: Scheduler, seq: Sequence) -> None:
        self._queued[seq.request.id] = self._claims.pop(seq.request.id).seq
        scheduler.waiting.add(seq)

    def _start(self, claim: _Claim, step: Step, *, may_load: bool) -> bool | None:
        """Whether there is anything to read, which it then asks for. None: it has to wait."""
        seq, manager, table = claim.seq, self._manager, claim.seq.block_table
        if (cached := manager.match(table, seq.num_expected - 1)) is None:
            return None
        if (end := self._stored_length(seq, cached)) == cached:
            return False
        if not may_load:
            return None
        # It has no slot, so its pages go into no page table.
        if not manager.allocate(table, NO_SLOT, cached, end, end, end, Step(copies=step.copies)):
            return None
        claim.end, claim.tries, size = end, claim.tries + 1, manager.page_size
        claim.load = next(self._numbers)
        self._next.read[claim.load] = [
            DiskPage(_name(table.path[index], group), group, held[index - first], 0.0)
            for group, (held, first) in enumerate(zip(table.pages, table.first, strict=True))
            for index in range(max(first, cached // size), end // size)
        ]
        return True

    def _stored_length(self, seq: Sequence, cached: int) -> int:
        """The longest prefix for which the disk has every page that is needed after `cached`."""
        pools, size = self._manager.pools, self._manager.page_size
        path, best = seq.block_table.path[: (seq.num_expected - 1) // size], cached
        intact_from = [0] * len(pools)  # in each group, no page is absent from here on
        for length in range(cached // size + 1, len(path) + 1):
            for pool in pools:
                if not self._on_disk(_name(path[length - 1], pool.index)):
                    if not pool.group.window:
                        return best
                    intact_from[pool.index] = length
            if all(intact_from[pool.index] <= pool.first_visible(length * size) for pool in pools):
                best = length * size
        return best


def _folder_of(owner: str) -> str:
    return root_key([owner]).hex()[:32]


def _name(node: PrefixNode, group: int) -> str:
    return f"{_folder_of(node.owner)}/{node.key.hex()}-{group}"
