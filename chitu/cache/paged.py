"""The one owner of pages: lends them to requests, and finds the prefixes they can reuse."""

from chitu.cache.pool import PagePool
from chitu.cache.prefix import ABSENT, Node, PrefixTree
from chitu.protocol.state import CacheLayout
from chitu.protocol.step import Pages, Step

NO_SEAT = -1


class Lease:
    """A request's place in the prefix tree and, while it runs, its pages."""

    __slots__ = (
        "capacity",
        "extra_keys",
        "first",
        "goal",
        "pages",
        "path",
        "published",
        "seat",
        "writing",
    )

    def __init__(self, extra_keys: tuple[str, ...]) -> None:
        self.extra_keys = extra_keys
        self.path: list[Node] = []  # empty without a prefix cache
        self.reset()

    def reset(self) -> None:
        self.seat = NO_SEAT
        self.pages: list[list[int]] = []  # in each group, those that it holds, in order
        self.first: list[int] = []  # in each group, the index of the first of them
        self.capacity = 0  # tokens that its pages reach to
        self.goal = 0  # tokens that there should stay room for
        self.published = 0  # pages of the path that it has offered for reuse
        self.writing = range(0)  # pages of the path that others may be waiting for


class PagedCache:
    def __init__(self, layout: CacheLayout, *, reuse: bool) -> None:
        self.page_size = layout.page_size
        self.pools = [PagePool(i, group, self.page_size) for i, group in enumerate(layout.groups)]
        self.tree = PrefixTree(self.page_size, len(self.pools), layout.lookahead) if reuse else None
        self._slides = any(group.window for group in layout.groups)

    @property
    def usage(self) -> float:
        return max(len(pool.holders) / pool.group.pages for pool in self.pools)

    def enter(self, prompt: list[int], extra_keys: tuple[str, ...]) -> Lease:
        lease = Lease(extra_keys)
        if self.tree:
            self.tree.extend(lease.path, prompt, extra_keys)
        return lease

    def match(self, lease: Lease, limit: int) -> int | None:
        """How many of its first `limit` tokens a request need not compute.

        None means that it should wait: a running request is about to compute more of them.
        """
        path = lease.path[: limit // self.page_size]
        hit = 0
        intact_from = [0] * len(self.pools)  # in each group, no page is absent from here on
        for length, node in enumerate(path, 1):
            if ABSENT in node.pages:
                if not self._slides:
                    break
                for group, page in enumerate(node.pages):
                    if page == ABSENT:
                        intact_from[group] = length
            if not self._slides or all(
                intact_from[pool.index] <= pool.first_seen(length * self.page_size)
                for pool in self.pools
            ):
                hit = length
        return None if hit < len(path) and path[hit].writers else hit * self.page_size

    def admit(
        self, lease: Lease, seat: int, hit: int, start: int, goal: int, most: int, step: Step
    ) -> bool:
        """Starts a request at position `start`, if there is room for it to reach `goal` tokens.

        It will never have more than `most`. Positions from `hit` to `start` get blank pages, for
        state that comes from elsewhere.
        """
        first = [pool.first_seen(start) for pool in self.pools]
        found = [
            [node.pages[group] for node in lease.path[index : hit // self.page_size]]
            for group, index in enumerate(first)
        ]
        pages = self._lend(found, first, goal, most, step)
        if pages is None:
            return False
        for pool, index, held in zip(self.pools, first, pages, strict=True):
            held += [pool.take() for _ in range(index + len(held), pool.pages_for(start))]
        lease.seat, lease.pages, lease.first, lease.goal = seat, pages, first, goal
        lease.capacity = (first[0] + len(pages[0])) * self.page_size
        lease.writing = range(hit // self.page_size, len(lease.path))
        for index in lease.writing:
            lease.path[index].writers += 1
        self._promise(lease, 1)
        step.pages += [Pages(g, seat, first[g], held.copy()) for g, held in enumerate(pages)]
        return True

    def _lend(
        self, found: list[list[int]], first: list[int], goal: int, most: int, step: Step
    ) -> list[list[int]] | None:
        """A new request's pages in each group: here just the cached ones, which it shares."""
        for pool, pages in zip(self.pools, found, strict=True):
            needed = _held_at(pool, goal) - sum(page in pool.holders for page in pages)
            passing = min(pool.pages_for(goal), pool.group.most_held) - _held_at(pool, goal)
            if pool.promised + needed + passing > pool.available:
                return None
        for pool, pages in zip(self.pools, found, strict=True):
            pool.share(pages)
        return found

    def grow(self, lease: Lease, tokens: int, step: Step) -> bool:
        """Gives a request pages for this many tokens, or nothing if there are too few."""
        have = lease.capacity // self.page_size
        if (count := self.pools[0].pages_for(tokens) - have) <= 0:
            return True
        if any(pool.available < count for pool in self.pools):
            return False
        self._promise(lease, -1)
        for pool, held in zip(self.pools, lease.pages, strict=True):
            pages = [pool.take() for _ in range(count)]
            held.extend(pages)
            step.pages.append(Pages(pool.index, lease.seat, have, pages))
        lease.capacity += count * self.page_size
        self._promise(lease, 1)
        return True

    def commit(self, lease: Lease, tokens: list[int], computed: int) -> None:
        """Offers the newly completed pages for reuse, and takes back those out of sight."""
        complete = computed // self.page_size
        if complete > lease.published and self.tree:
            self.tree.extend(lease.path, tokens, lease.extra_keys)
            for pool, held, first in zip(self.pools, lease.pages, lease.first, strict=True):
                for index in range(max(lease.published, first), complete):
                    pool.publish(held[index - first], lease.path[index])
            lease.published = complete
            self._stop_writing(lease, complete)
        if self._slides:
            for pool, held in zip(self.pools, lease.pages, strict=True):
                if passed := pool.first_seen(computed) - lease.first[pool.index]:
                    self._promise(lease, -1)
                    pool.release(held[:passed])
                    del held[:passed]
                    lease.first[pool.index] += passed
                    self._promise(lease, 1)

    def release(self, lease: Lease) -> None:
        """Takes back all of a request's pages, if it has any."""
        for pool, held in zip(self.pools, lease.pages, strict=False):
            pool.release(reversed(held))  # a page is of no use without those before it
        self._stop_writing(lease, len(lease.path))
        self._promise(lease, -1)
        lease.reset()

    def leave(self, lease: Lease) -> None:
        self.release(lease)
        if self.tree:
            self.tree.leave(lease.path)

    def flush(self, owner: str) -> None:
        for pool in self.pools:
            pool.forget(owner)

    def _promise(self, lease: Lease, sign: int) -> None:
        """Books, or cancels, the pages that a request still lacks for its goal."""
        if lease.capacity < lease.goal:
            for pool, held in zip(self.pools, lease.pages, strict=True):
                pool.promised += sign * max(_held_at(pool, lease.goal) - len(held), 0)

    def _stop_writing(self, lease: Lease, before: int) -> None:
        done = range(lease.writing.start, min(before, lease.writing.stop))
        for index in done:
            lease.path[index].writers -= 1
        lease.writing = lease.writing[len(done) :]


def _held_at(pool: PagePool, tokens: int) -> int:
    return min(pool.pages_for(tokens), pool.group.most_held - pool.group.passing)
