"""Allocates the pages of the KV cache, and finds the cached prefixes that requests can reuse.

Layers with the same attention window form a group, and each group has its own pool of pages. The
prefix cache is one tree of page keys, whose nodes point to a page in each group.

A request can start after a prefix only if every group has the pages that its next token sees. A
window's pool is too small to offer that everywhere. So it keeps *resume points*, where later
prompts are likely to start: the ends of prompts and of answers, and where prompts have branched.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from chitu.protocol.cache import CacheLayout, PageGroup, page_keys, root_key
from chitu.protocol.messages import Image
from chitu.protocol.step import PageCopy, PageTableUpdate, Step

NO_PAGE = -1
NO_SLOT = -1

# Tokens at a prompt's end that the next may not share: a template's opening of the answer, or a
# short question about a document.
_PROMPT_TAIL = 64
# One in this many of a window's pages may wait for a branch that is not known yet.
_PASSED_SHARE = 8


class BlockTable:
    """A request's path in the prefix tree and, while it runs, its slot and pages."""

    __slots__ = (
        "branch",
        "capacity",
        "extra_keys",
        "first",
        "images",
        "pages",
        "path",
        "prompt_len",
        "published",
        "reserved_len",
        "resume",
        "slot",
        "writing",
    )

    def __init__(
        self, extra_keys: tuple[str, ...], prompt_len: int, images: Sequence[Image] = ()
    ) -> None:
        self.extra_keys, self.prompt_len, self.images = extra_keys, prompt_len, images
        self.branch = 0  # pages of the path that the tree had before it came
        self.path: list[PrefixNode] = []  # empty without a prefix cache
        self.reset()

    def reset(self) -> None:
        self.slot = NO_SLOT
        self.pages: list[list[int]] = []  # in each group, those that it holds, in order
        self.first: list[int] = []  # in each group, the index of the first of them
        self.capacity = 0  # positions that its pages cover
        self.reserved_len = 0  # positions that pages are reserved for
        self.published = 0  # pages of the path that it has added to the prefix cache
        self.resume = 0  # pages of the path after which it would go on, if it were preempted
        self.writing = range(0)  # pages of the path that others may be waiting for


class PageListener(Protocol):
    """Is told how the prefix cache changes. A page keeps its content until the next step."""

    def published(self, table: BlockTable, index: int, group: int, page: int) -> None: ...

    def evicted(self, node: PrefixNode, group: int, page: int) -> None: ...

    def flushed(self, owner: str) -> None: ...


class BlockManager:
    preempts = True  # if not, a request that can't grow has only to wait for the pending steps

    def __init__(self, layout: CacheLayout, *, prefix_cache: bool) -> None:
        self.page_size = layout.page_size
        self.pools = [PagePool(i, group, self.page_size) for i, group in enumerate(layout.groups)]
        self.tree = PrefixTree(layout) if prefix_cache else None
        self._windowed = [pool for pool in self.pools if pool.group.window]

    @property
    def usage(self) -> float:
        return max(len(pool.ref_counts) / pool.group.pages for pool in self.pools)

    def listen(self, listener: PageListener) -> None:
        for pool in self.pools:
            pool.listener = listener

    def add(
        self, prompt: list[int], extra_keys: tuple[str, ...], images: Sequence[Image] = ()
    ) -> BlockTable:
        """Enters a new request in the prefix tree. It has no pages yet."""
        table = BlockTable(extra_keys, len(prompt), images)
        if self.tree:
            table.branch = self.tree.extend(table.path, prompt, extra_keys, images)
            self._keep(table, table.branch, table.branch)
        return table

    def match(self, table: BlockTable, limit: int) -> int | None:
        """How many of its first `limit` tokens a request need not compute.

        None means that it should wait: a running request is about to compute more of them.
        """
        path, cached = table.path[: limit // self.page_size], self.cached_length(table, limit)
        index = cached // self.page_size
        return None if index < len(path) and path[index].writers else cached

    def cached_length(self, table: BlockTable, limit: int) -> int:
        """The same, as the prefix cache is now."""
        path, size = table.path, self.page_size
        length = min(len(path), limit // size)
        for pool in self.pools:
            if not pool.group.window:
                absent = (i for i in range(length) if path[i].pages[pool.index] == NO_PAGE)
                length = next(absent, length)
        if self._windowed:  # backwards, until every window is whole
            firsts = [pool.first_visible(length * size) for pool in self._windowed]
            for index in reversed(range(length)):
                if index < min(firsts):
                    break
                for pool, first in zip(self._windowed, firsts, strict=True):
                    if index >= first and path[index].pages[pool.index] == NO_PAGE:
                        length = index
                if length == index:
                    firsts = [pool.first_visible(length * size) for pool in self._windowed]
        return length * size

    def allocate(
        self,
        table: BlockTable,
        slot: int,
        cached: int,
        start: int,
        reserved_len: int,
        max_len: int,
        step: Step,
    ) -> bool:
        """Gives a request pages up to position `start`, if there is room for `reserved_len`.

        It will never need more than `max_len`. The first `cached` positions are a prefix hit.
        Those from there to `start` get empty pages, for a KV connector to fill.
        """
        first = [pool.first_visible(start) for pool in self.pools]
        found = [
            [node.pages[group] for node in table.path[index : cached // self.page_size]]
            for group, index in enumerate(first)
        ]
        pages = self._initial_pages(found, first, reserved_len, max_len, step)
        if pages is None:
            return False
        for pool, index, held in zip(self.pools, first, pages, strict=True):
            held += [pool.take() for _ in range(index + len(held), pool.pages_for(start))]
        table.slot, table.pages, table.first, table.reserved_len = slot, pages, first, reserved_len
        ends = (index + len(held) for index, held in zip(first, pages, strict=True))
        table.capacity, table.resume = min(ends) * self.page_size, start // self.page_size
        table.writing = range(cached // self.page_size, len(table.path))
        for index in table.writing:
            table.path[index].writers += 1
        self._keep(table, table.branch, table.branch)
        self._keep_prompt_end(table)
        self._reserve(table, 1)
        step.pages += [
            PageTableUpdate(g, slot, first[g], held.copy()) for g, held in enumerate(pages)
        ]
        return True

    def _initial_pages(
        self, found: list[list[int]], first: list[int], reserved_len: int, max_len: int, step: Step
    ) -> list[list[int]] | None:
        """A new request's pages in each group: here just the cached ones, which it shares."""
        if not all(pool.has_room(reserved_len, found[pool.index]) for pool in self.pools):
            return None
        for pool, pages in zip(self.pools, found, strict=True):
            pool.share(pages)
        return found

    def grow(self, table: BlockTable, tokens: int, step: Step) -> bool:
        """Gives a request pages for this many tokens, or nothing if there are too few."""
        if tokens <= table.capacity:
            return True
        wanted = self.pools[0].pages_for(tokens)
        for pool in self.pools:
            if pool.available < wanted - table.first[pool.index] - len(table.pages[pool.index]):
                return False
        self._reserve(table, -1)
        for pool, held in zip(self.pools, table.pages, strict=True):
            end = table.first[pool.index] + len(held)
            if pages := [pool.take() for _ in range(end, wanted)]:
                held.extend(pages)
                step.pages.append(PageTableUpdate(pool.index, table.slot, end, pages))
        table.capacity = wanted * self.page_size
        self._reserve(table, 1)
        return True

    def commit(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Adds newly filled pages to the prefix cache, and frees those that a window has passed."""
        complete = computed // self.page_size
        if complete > table.published and self.tree:
            self.tree.extend(table.path, tokens, table.extra_keys, table.images)
            for pool, held, first in zip(self.pools, table.pages, table.first, strict=True):
                for index in range(max(table.published, first), complete):
                    pool.publish(held[index - first], table.path[index])
                    if pool.listener:
                        pool.listener.published(table, index, pool.index, held[index - first])
            table.published = complete
            self._stop_writing(table, complete)
        if self._windowed:
            self._slide(table, computed)

    def _slide(self, table: BlockTable, computed: int) -> None:
        size, complete = self.page_size, computed // self.page_size
        for pool in self._windowed:
            if passed := pool.first_visible(computed) - table.first[pool.index]:
                self._reserve(table, -1)
                pool.release(table.pages[pool.index][:passed])
                del table.pages[pool.index][:passed]
                table.first[pool.index] += passed
                self._reserve(table, 1)
            # The window at its last full page stays a resume point, as it may end at any token.
            if complete > table.resume and self.tree:
                since = pool.first_visible(table.resume * size)
                for index in range(since, pool.first_visible(complete * size)):
                    pool.demote(table.path[index], in_answer=index * size >= table.prompt_len)
        table.resume = complete

    def free(self, table: BlockTable) -> None:
        """Releases a request's pages, if it has any. It stays in the prefix tree."""
        if table.pages:
            self._keep_prompt_end(table)
            self._keep(table, table.resume, table.resume)
        for pool, held in zip(self.pools, table.pages, strict=False):
            pool.release(reversed(held))  # a page is of no use without those before it
        self._stop_writing(table, len(table.path))
        self._reserve(table, -1)
        table.reset()

    def remove(self, table: BlockTable) -> None:
        self.free(table)
        if self.tree:
            self.tree.leave(table.path)

    def flush(self, owner: str) -> None:
        for pool in self.pools:
            pool.forget(owner)
        if listener := self.pools[0].listener:
            listener.flushed(owner)

    def _keep(self, table: BlockTable, shortest: int, longest: int) -> None:
        """Makes resume points of the prefixes from `shortest` to `longest` pages long."""
        for pool in self._windowed:
            pool.keep(table.path[pool.first_visible(shortest * self.page_size) : longest])

    def _keep_prompt_end(self, table: BlockTable) -> None:
        shared = max(table.prompt_len - _PROMPT_TAIL, 0)
        self._keep(table, shared // self.page_size, table.prompt_len // self.page_size)

    def _reserve(self, table: BlockTable, sign: int) -> None:
        """Reserves (+1) or gives up (-1) the pages that a request lacks for reserved_len."""
        if table.capacity < table.reserved_len:
            for pool, held in zip(self.pools, table.pages, strict=True):
                pool.reserved += sign * max(_decode_pages(pool, table.reserved_len) - len(held), 0)

    def _stop_writing(self, table: BlockTable, before: int) -> None:
        done = range(table.writing.start, min(before, table.writing.stop))
        for index in done:
            table.path[index].writers -= 1
        table.writing = table.writing[len(done) :]


class SkewBlockManager(BlockManager):
    """Gives each request one contiguous run of pages, for all the tokens that it may have.

    A run can't share pages, so it starts with a copy of the cached prefix. It never has to grow.
    A window's pages come and go as in any cache, but there is room for every request's most.
    """

    preempts = False

    def __init__(self, layout: CacheLayout, *, prefix_cache: bool) -> None:
        super().__init__(layout, prefix_cache=prefix_cache)
        self._promised = [0] * len(self.pools)  # in each group, the sum of the requests' peaks

    def allocate(
        self,
        table: BlockTable,
        slot: int,
        cached: int,
        start: int,
        reserved_len: int,
        max_len: int,
        step: Step,
    ) -> bool:
        if not super().allocate(table, slot, cached, start, max_len, max_len, step):
            return False
        self._promise(table, 1)
        return True

    def free(self, table: BlockTable) -> None:
        self._promise(table, -1)
        super().free(table)

    def _promise(self, table: BlockTable, sign: int) -> None:
        for pool in self._windowed:
            self._promised[pool.index] += sign * pool.peak(table.reserved_len)

    def _initial_pages(
        self, found: list[list[int]], first: list[int], reserved_len: int, max_len: int, step: Step
    ) -> list[list[int]] | None:
        runs = {}
        for pool, sources in zip(self.pools, found, strict=True):
            if pool.group.window:
                promised = self._promised[pool.index] + pool.peak(max_len)
                if promised > pool.group.pages or not pool.has_room(max_len, sources):
                    return None
            elif (run := _cheapest_run(pool, pool.pages_for(max_len), sources)) is None:
                return None
            else:
                runs[pool.index] = run
        for pool in self._windowed:
            pool.share(found[pool.index])
        for group, run in runs.items():
            step.copies += [PageCopy(group, *move) for move in zip(found[group], run, strict=False)]
            for page in run:
                self.pools[group].claim(page)
        return [runs.get(group, shared) for group, shared in enumerate(found)]


class PagePool:
    """The pages of one group. Each is free, cached, passed, or referenced by some request."""

    def __init__(self, index: int, group: PageGroup, page_size: int) -> None:
        self.index, self.group, self.page_size = index, group, page_size
        # Taken from the end, so that memory is touched only as far as it is needed.
        self.free = dict.fromkeys(reversed(range(group.pages)))
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # In the prefix cache too, but behind a window and part of no resume point.
        self.passed: OrderedDict[int, None] = OrderedDict()
        self.ref_counts: dict[int, int] = {}  # by page, if above zero
        self.reserved = 0  # available pages that running requests are expected to need
        self.listener: PageListener | None = None
        self._nodes: dict[int, PrefixNode] = {}  # of the pages that the prefix tree points to

    @property
    def available(self) -> int:
        return self.group.pages - len(self.ref_counts)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def first_visible(self, position: int) -> int:
        """The index of the earliest page that a token at this position attends to."""
        window = self.group.window
        return max(position + 1 - window, 0) // self.page_size if window else 0

    def peak(self, tokens: int) -> int:
        """The most pages that a request of this length needs for one step."""
        return min(self.pages_for(tokens), self.group.max_per_request)

    def has_room(self, tokens: int, shared: list[int]) -> bool:
        already_in_use = sum(page in self.ref_counts for page in shared)
        return self.reserved + self.peak(tokens) - already_in_use <= self.available

    def take(self) -> int:
        """A page to write in. The caller has checked that one is available."""
        if self.passed and self._reuses_passed():
            page = next(iter(self.passed))
        else:
            page = next(reversed(self.free)) if self.free else next(iter(self.cached))
        self.claim(page)
        return page

    def _reuses_passed(self) -> bool:
        """Passed pages go first, but a large pool spares some, or stale points would fill it."""
        share = self.group.pages // _PASSED_SHARE
        if self.free:
            return self.group.reuses_passed and len(self.passed) > share
        return len(self.passed) > share or share < self.group.max_per_request or not self.cached

    def keep(self, nodes: list[PrefixNode]) -> None:
        """Their pages belong to a resume point, also those that are yet to be computed."""
        for node in nodes:
            node.kept |= 1 << self.index
            if self._unlist(page := node.pages[self.index]):
                self.cached[page] = None

    def demote(self, node: PrefixNode, *, in_answer: bool) -> None:
        """For a page that a window has passed. Prompts seldom branch within an answer."""
        if not node.kept & 1 << self.index and self._unlist(page := node.pages[self.index]):
            self.passed[page] = None
            self.passed.move_to_end(page, last=not in_answer)

    def claim(self, page: int) -> None:
        """Takes a particular unreferenced page, and evicts its content from the prefix cache."""
        if node := self._nodes.pop(page, None):
            if self.listener:
                self.listener.evicted(node, self.index, page)
            self._unlist(page)
            node.pages[self.index] = NO_PAGE
            if node.kept and not node.writers:
                node.kept &= ~(1 << self.index)
            node.prune()
        elif page == next(reversed(self.free)):
            self.free.popitem()  # unlike del, leaves no tombstone for the next search to pass
        else:
            del self.free[page]
        self.ref_counts[page] = 1

    def share(self, pages: Iterable[int]) -> None:
        """Adds a reference to pages of the prefix cache."""
        for page in pages:
            self._unlist(page)
            self.ref_counts[page] = self.ref_counts.get(page, 0) + 1

    def release(self, pages: Iterable[int]) -> None:
        """Of the pages that stay cached, the first given is the first evicted."""
        for page in pages:
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                del self.ref_counts[page]
                (self.cached if page in self._nodes else self.free)[page] = None

    def forget(self, owner: str) -> None:
        """Takes all of an owner's pages out of the prefix tree."""
        for page, node in [each for each in self._nodes.items() if each[1].owner == owner]:
            node.pages[self.index] = NO_PAGE
            node.prune()
            self._drop(page)

    def publish(self, page: int, node: PrefixNode) -> None:
        """Adds a full page to the prefix cache. It replaces an older copy, to outlive it."""
        if (older := node.pages[self.index]) != NO_PAGE:
            self._drop(older)
        node.pages[self.index] = page
        self._nodes[page] = node

    def _drop(self, page: int) -> None:
        """For a page that the prefix tree no longer points to."""
        self._nodes.pop(page, None)
        if self._unlist(page):
            self.free[page] = None

    def _unlist(self, page: int) -> bool:
        """Takes a page out of the order of eviction, and says whether it was there."""
        if page in self.cached:
            del self.cached[page]
        elif page in self.passed:
            del self.passed[page]
        else:
            return False
        return True


class PrefixNode:
    """One page of tokens after a given prefix. It lives while anything refers to it."""

    __slots__ = ("children", "kept", "key", "owner", "pages", "parent", "users", "writers")

    def __init__(self, parent: PrefixNode | None, key: bytes, owner: str, groups: int) -> None:
        self.parent, self.key, self.owner = parent, key, owner
        self.children: dict[bytes, PrefixNode] = {}
        self.pages = [NO_PAGE] * groups  # in each group, the page that caches it
        self.kept = 0  # a bit for each group in which a resume point needs its page
        self.users = 0  # waiting and running requests that start with this prefix
        self.writers = 0  # running requests that are about to compute it

    def prune(self) -> None:
        """Takes this node out of the tree if nothing refers to it, and likewise its ancestors."""
        node = self
        while node.parent and not (node.users or node.children or max(node.pages) > NO_PAGE):
            del node.parent.children[node.key]
            node = node.parent


class PrefixTree:
    def __init__(self, layout: CacheLayout) -> None:
        self._page_size, self._lookahead = layout.page_size, layout.lookahead
        self._groups = len(layout.groups)
        self.root = PrefixNode(None, b"", "", self._groups)

    def extend(
        self,
        path: list[PrefixNode],
        tokens: list[int],
        extra_keys: Sequence[str],
        images: Sequence[Image] = (),
    ) -> int:
        """Lengthens a request's path to cover all the whole pages of its tokens.

        Returns how many of the path's nodes were in the tree already.
        """
        known = len(path)
        node, parent = (path[-1], path[-1].key) if path else (self.root, root_key(extra_keys))
        for key in page_keys(parent, tokens, self._page_size, self._lookahead, len(path), images):
            if key in node.children:
                known += 1
            else:
                node.children[key] = PrefixNode(node, key, extra_keys[0], self._groups)
            node = node.children[key]
            node.users += 1
            path.append(node)
        return known

    def leave(self, path: list[PrefixNode]) -> None:
        for node in path:
            node.users -= 1
        if path:
            path[-1].prune()
        path.clear()


def _decode_pages(pool: PagePool, tokens: int) -> int:
    """The pages that a request of this length holds while it decodes."""
    return min(pool.pages_for(tokens), pool.group.max_per_request - pool.group.prefill_extra)


def _cheapest_run(pool: PagePool, length: int, wanted: list[int]) -> list[int] | None:
    """The unreferenced run that evicts least. A page costs more the later it was last used."""
    if length > pool.available:
        return None
    cost = np.zeros(pool.group.pages)
    cost[list(pool.cached)] = np.arange(1, len(pool.cached) + 1)
    cost[wanted] = len(pool.cached) + 1
    held = np.zeros(pool.group.pages)
    held[list(pool.ref_counts)] = 1
    totals = np.pad(np.stack([cost, held]).cumsum(1), ((0, 0), (1, 0)))
    costs, blocked = totals[:, length:] - totals[:, :-length]
    start = int(np.where(blocked, np.inf, costs).argmin())
    return None if blocked[start] else list(range(start, start + length))
