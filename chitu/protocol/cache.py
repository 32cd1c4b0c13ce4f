"""The KV cache in plain data: what layers keep, how it is paged, and the key of each page.

Sizing, prefix caching and routing work from these, and know no model.
"""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256
from math import prod

import msgspec
from msgspec import Struct

from chitu.protocol.messages import Image


class PagedState(Struct, frozen=True):
    """A tensor with an entry for each token. States with the same window share their pages.

    Recurrent state is a page that keeps only its latest entries. A full page is then a snapshot,
    and it is shared, evicted and sent like any other.
    """

    name: str
    shape: tuple[int, ...]  # of one entry
    window: int | None = None  # a token sees this many entries, its own included; None: all
    first_head: int = 0  # of the whole layer's, as the first dimension is this rank's heads
    stride: int = 1  # tokens that an entry stands for
    # Entries that a page keeps, in float32. None keeps all, in the cache's dtype.
    kept: int | None = None
    # An entry is a key and a value of one width, and no query picks its entries from a list.
    keys_and_values: bool = False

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
    max_per_request: int
    prefill_extra: int = 0  # of those, how many it needs only while it computes a prompt chunk
    reuses_passed: bool = False  # pages that a window has passed, to leave memory untouched


class CacheLayout(Struct, frozen=True):
    page_size: int
    groups: tuple[PageGroup, ...]
    max_seq_len: int  # a request this long can run alone
    lookahead: int = 0  # an entry depends on this many tokens after its own, as an MTP layer's does


def root_key(extra_keys: Sequence[str]) -> bytes:
    """The parent of a request's first page. Requests that differ in an extra key share no page."""
    return sha256(msgspec.msgpack.encode(extra_keys)).digest()


def page_keys(
    parent: bytes,
    tokens: list[int],
    page_size: int,
    lookahead: int,
    first: int = 0,
    images: Sequence[Image] = (),
) -> Iterator[bytes]:
    """The keys of the full pages from index `first` on, the same in an engine and in a router.

    A key hashes the parent's key, the page's tokens, and `lookahead` tokens past its end. It also
    hashes the digests of the images that begin on the page, so earlier pages don't depend on them.
    """
    length = page_size + lookahead
    for start in range(first * page_size, len(tokens) - length + 1, page_size):
        own = array("i", tokens[start : start + length]).tobytes()
        for image in images:
            if start <= image.start < start + page_size:
                own += array("i", [image.start]).tobytes() + image.digest
        parent = sha256(parent + own).digest()
        yield parent
