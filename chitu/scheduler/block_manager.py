"""The one owner of pages: lends them to requests, and finds the prefixes they can reuse."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from chitu.protocol.cache import CacheLayout, PageGroup, page_keys, root_key
from chitu.protocol.step import Copy, Pages, Step

# MERGED chitu.scheduler.prefix
# The pages that requests could share, as a tree of their keys.

ABSENT = -1


class Node:
    """One page of tokens after a given prefix. It lives while anything refers to it."""

    __slots__ = ("children", "key", "owner", "pages", "parent", "users", "writers")

    def __init__(self, parent: "Node | None", key: bytes, owner: str, groups: int) -> None:
        self.parent, self.key, self.owner = parent, key, owner
        self.children: dict[bytes, Node] = {}
        self.pages = [ABSENT] * groups  # where each group has this page's state
        self.users = 0  # waiting and running requests that start with this prefix
        self.writers = 0  # running requests that are about to compute it

    def prune(self) -> None:
        """Takes this node out of the tree if it is of no more use, and so on upwards."""
        node = self
        while node.parent and not (node.users or node.children or max(node.pages) > ABSENT):
            del node.parent.children[node.key]
            node = node.parent


class PrefixTree:
    def __init__(self, page_size: int, groups: int, lookahead: int) -> None:
        self.root = Node(None, b"", "", groups)
        self._page_size, self._groups, self._lookahead = page_size, groups, lookahead

    def extend(self, path: list[Node], tokens: list[int], extra_keys: Sequence[str]) -> None:
        """Lengthens a request's path to cover all the whole pages of its tokens."""
        node, parent = (path[-1], path[-1].key) if path else (self.root, root_key(extra_keys))
        for key in page_keys(parent, tokens, self._page_size, self._lookahead, len(path)):
            if key not in node.children:
                node.children[key] = Node(node, key, extra_keys[0], self._groups)
            node = node.children[key]
            node.users += 1
            path.append(node)

    def leave(self, path: list[Node]) -> None:
        for node in path:
            node.users -= 1
        if path:
            path[-1].prune()
        path.clear()


# MERGED chitu.scheduler.pool
# The pages of one group. Each is free, cached, or held by at least one request.


class PagePool:
    def __init__(self, index: int, group: PageGroup, page_size: int) -> None:
        self.index, self.group, self.page_size = index, group, page_size
        # Taken from the end, so that memory is touched only as far as it is needed.
        self.free = dict.fromkeys(reversed(range(group.pages)))
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders: dict[int, int] = {}
        self.promised = 0  # of the available pages, how many running requests are expected to take
        self._nodes: dict[int, Node] = {}  # of the pages that the prefix tree points to

    @property
    def available(self) -> int:
        return self.group.pages - len(self.holders)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_seen(self, position: int) -> int:
        """The index of the earliest page that a token at this position attends to."""
        window = self.group.window
        return max(position + 1 - window, 0) // self.page_size if window else 0

    def take(self) -> int:
        """A page to write in. The caller has checked that one is available."""
        page = next(reversed(self.free)) if self.free else next(iter(self.cached))
        self.claim(page)
        return page

    def claim(self, page: int) -> None:
        """Takes this very page, which nobody holds, and evicts what it had."""
        if node := self._nodes.pop(page, None):
            del self.cached[page]
            node.pages[self.index] = ABSENT
            node.prune()
        elif page == next(reversed(self.free)):
            self.free.popitem()  # unlike del, leaves no tombstone for the next search to pass
        else:
            del self.free[page]
        self.holders[page] = 1

    def share(self, pages: Iterable[int]) -> None:
        """Holds pages that the prefix tree points to."""
        for page in pages:
            self.cached.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        """Of the pages that stay cached, the first given is the first evicted."""
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                (self.cached if page in self._nodes else self.free)[page] = None

    def forget(self, owner: str) -> None:
        """Takes all of an owner's pages out of the prefix tree."""
        for page, node in [each for each in self._nodes.items() if each[1].owner == owner]:
            node.pages[self.index] = ABSENT
            node.prune()
            self._drop(page)

    def publish(self, page: int, node: Node) -> None:
        """Offers a held, complete page for reuse. It replaces an older copy, to outlive it."""
        self._drop(node.pages[self.index])
        node.pages[self.index] = page
        self._nodes[page] = node

    def _drop(self, page: int) -> None:
        """For a page that the prefix tree no longer points to."""
        self._nodes.pop(page, None)
        if page in self.cached:
            del self.cached[page]
            self.free[page] = None


# MERGED chitu.scheduler.block_manager
# The one owner of pages: lends them to requests, and finds the prefixes they can reuse.

NO_SLOT = -1


class BlockTable:
    """A request's place in the prefix tree and, while it runs, its pages."""

    __slots__ = (
        "capacity",
        "extra_keys",
        "first",
        "goal",
        "pages",
        "path",
        "published",
        "slot",
        "writing",
    )

    def __init__(self, extra_keys: tuple[str, ...]) -> None:
        self.extra_keys = extra_keys
        self.path: list[Node] = []  # empty without a prefix cache
        self.reset()

    def reset(self) -> None:
        self.slot = NO_SLOT
        self.pages: list[list[int]] = []  # in each group, those that it holds, in order
        self.first: list[int] = []  # in each group, the index of the first of them
        self.capacity = 0  # tokens that its pages reach to
        self.goal = 0  # tokens that there should stay room for
        self.published = 0  # pages of the path that it has offered for reuse
        self.writing = range(0)  # pages of the path that others may be waiting for


class BlockManager:
    def __init__(self, layout: CacheLayout, *, reuse: bool) -> None:
        self.page_size = layout.page_size
        self.pools = [PagePool(i, group, self.page_size) for i, group in enumerate(layout.groups)]
        self.tree = PrefixTree(self.page_size, len(self.pools), layout.lookahead) if reuse else None
        self._slides = any(group.window for group in layout.groups)

    @property
    def usage(self) -> float:
        return max(len(pool.holders) / pool.group.pages for pool in self.pools)

    def enter(self, prompt: list[int], extra_keys: tuple[str, ...]) -> BlockTable:
        lease = BlockTable(extra_keys)
        if self.tree:
            self.tree.extend(lease.path, prompt, extra_keys)
        return lease

    def match(self, lease: BlockTable, limit: int) -> int | None:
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
        self, lease: BlockTable, slot: int, hit: int, start: int, goal: int, most: int, step: Step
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
        lease.slot, lease.pages, lease.first, lease.goal = slot, pages, first, goal
        lease.capacity = (first[0] + len(pages[0])) * self.page_size
        lease.writing = range(hit // self.page_size, len(lease.path))
        for index in lease.writing:
            lease.path[index].writers += 1
        self._promise(lease, 1)
        step.pages += [Pages(g, slot, first[g], held.copy()) for g, held in enumerate(pages)]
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

    def grow(self, lease: BlockTable, tokens: int, step: Step) -> bool:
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
            step.pages.append(Pages(pool.index, lease.slot, have, pages))
        lease.capacity += count * self.page_size
        self._promise(lease, 1)
        return True

    def commit(self, lease: BlockTable, tokens: list[int], computed: int) -> None:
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

    def release(self, lease: BlockTable) -> None:
        """Takes back all of a request's pages, if it has any."""
        for pool, held in zip(self.pools, lease.pages, strict=False):
            pool.release(reversed(held))  # a page is of no use without those before it
        self._stop_writing(lease, len(lease.path))
        self._promise(lease, -1)
        lease.reset()

    def leave(self, lease: BlockTable) -> None:
        self.release(lease)
        if self.tree:
            self.tree.leave(lease.path)

    def flush(self, owner: str) -> None:
        for pool in self.pools:
            pool.forget(owner)

    def _promise(self, lease: BlockTable, sign: int) -> None:
        """Books, or cancels, the pages that a request still lacks for its goal."""
        if lease.capacity < lease.goal:
            for pool, held in zip(self.pools, lease.pages, strict=True):
                pool.promised += sign * max(_held_at(pool, lease.goal) - len(held), 0)

    def _stop_writing(self, lease: BlockTable, before: int) -> None:
        done = range(lease.writing.start, min(before, lease.writing.stop))
        for index in done:
            lease.path[index].writers -= 1
        lease.writing = lease.writing[len(done) :]


def _held_at(pool: PagePool, tokens: int) -> int:
    return min(pool.pages_for(tokens), pool.group.most_held - pool.group.passing)


# MERGED chitu.scheduler.skew
# The skew cache: a request gets one contiguous run of pages, for all the tokens it may have.


class SkewBlockManager(BlockManager):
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
