"""What layers keep between steps. Sizing and reuse work from this, and know no model."""

from math import prod

from msgspec import Struct


class PagedState(Struct, frozen=True):
    """A tensor with an entry for each token. States with the same window share their pages."""

    name: str
    shape: tuple[int, ...]  # of one entry
    window: int | None = None  # a token sees this many entries, its own included; None: all
    first_head: int = 0  # of the whole layer's, as the first dimension is this rank's heads

    @property
    def elements(self) -> int:
        return prod(self.shape)


class PageGroup(Struct, frozen=True):
    """The pool of pages for the states of one window."""

    window: int | None
    pages: int
    most_held: int  # by one request at once


class CacheLayout(Struct, frozen=True):
    page_size: int
    groups: tuple[PageGroup, ...]
    max_seq_len: int  # a request this long can run alone
    lookahead: int = 0  # an entry depends on this many tokens after its own, as an MTP layer's does
