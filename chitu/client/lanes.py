"""Threads for the work on a request's text, so that it stalls no stream and no smaller request."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from chitu.heap import trim_heap

T = TypeVar("T")

SMALL, MEDIUM = 32 * 1024, 256 * 1024  # the most bytes that the first two lanes take
_GRAMMAR_THREADS = 32  # they mostly wait for a child process


def lane_of(size: int) -> int:
    """0 for small, 1 for medium and 2 for large."""
    return bisect_left((SMALL, MEDIUM), size)


class Lanes:
    """A queue for each size of work. The large goes one at a time, which bounds its memory."""

    def __init__(self, threads: int) -> None:
        self._plain = [ThreadPoolExecutor(count, "chitu-text") for count in (threads, threads, 1)]
        counts = (_GRAMMAR_THREADS, _GRAMMAR_THREADS, 1)
        self._grammar = [ThreadPoolExecutor(count, "chitu-grammar") for count in counts]

    async def run(self, size: int, work: Callable[[], T], *, grammar: bool = False) -> T:
        """`size` is the bytes that it reads or writes. Even a short grammar may compile slowly."""
        pool = (self._grammar if grammar else self._plain)[lane_of(size)]
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            if size > MEDIUM:  # or its thread's heap stays as large as the largest request made it
                pool.submit(trim_heap)

    async def run_unless_small(self, size: int, work: Callable[[], T]) -> T:
        """For work whose time follows its size: small work is not worth a thread."""
        return work() if size <= SMALL else await self.run(size, work)

    def close(self) -> None:
        for pool in (*self._plain, *self._grammar):
            pool.shutdown(wait=False)
