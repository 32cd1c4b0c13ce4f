"""The name of a page of cache. An engine and a router derive the same one from the same request.

A page's key is a hash of its parent's key and its tokens. The chain starts from the request's extra
keys, so requests that differ in any of them share no page.
"""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256

import msgspec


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
