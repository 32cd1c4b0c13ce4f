"""What layers keep between steps. Sizing and reuse work from this, and know no model."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256
from math import prod

import msgspec
from msgspec import Struct

# MERGED chitu.protocol.state
# What layers keep between steps. Sizing and reuse work from this, and know no model.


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


# MERGED chitu.protocol.page_keys
# The name of a page of cache. An engine and a router derive the same one from the same request.
#
# A page's key is a hash of its parent's key and its tokens. The chain starts from the request's extra
# keys, so requests that differ in any of them share no page.


def root_key(extra_keys: Sequence[str]) -> bytes:
    """The parent of a request's first page."""
    return sha256(msgspec.msgpack.encode(extra_keys)).digest()


def page_keys(
    parent: bytes, tokens: list[int], page_size: int, lookahead: int, first: int = 0
) -> Iterator[bytes]:
    """Of the whole pages from index `first` on. Each depends on `lookahead` tokens past its end."""
    length = page_size + lookahead
    for start in range(first * page_size, len(tokens) - length + 1, page_size):
        parent = sha256(parent + array("i", tokens[start : start + length]).tobytes()).digest()
        yield parent
