"""The pages of one group. Each is free, cached, or held by at least one request."""

from collections import OrderedDict
from collections.abc import Iterable

from chitu.cache.prefix import ABSENT, Node
from chitu.protocol.state import PageGroup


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
