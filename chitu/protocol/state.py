"""What layers keep between steps. Sizing and reuse work from this, and know no model."""

from math import prod

from msgspec import Struct


class PagedState(Struct, frozen=True):
    """A tensor with an entry for each token. States with the same window share their pages.

    State that runs on from token to token is a page that keeps only its latest entries. So a full
    page is a snapshot, and it is shared, evicted and sent like any other.
    """

    name: str
    shape: tuple[int, ...]  # of one entry
    window: int | None = None  # a token sees this many entries, its own included; None: all
    first_head: int = 0  # of the whole layer's, as the first dimension is this rank's heads
    stride: int = 1  # tokens that an entry stands for
    kept: int | None = (
        None  # entries that a page keeps, in float32; None: all, in the cache's dtype
    )

    @property
    def elements(self) -> int:
        return prod(self.shape)

    def entries(self, page_size: int) -> int:
        return min(self.kept, page_size) if self.kept else page_size // self.stride

    def page_bytes(self, page_size: int, itemsize: int) -> int:
        return self.entries(page_size) * self.elements * (4 if self.kept else itemsize)


class PageGroup(Struct, frozen=True):
    """The pool of pages for the states of one window."""

    window: int | None
    pages: int
    most_held: int  # by one request at once
    passing: int = 0  # of those, how many all requests take turns with, for chunks of prompts


class CacheLayout(Struct, frozen=True):
    page_size: int
    groups: tuple[PageGroup, ...]
    max_seq_len: int  # a request this long can run alone
    lookahead: int = 0  # an entry depends on this many tokens after its own, as an MTP layer's does
