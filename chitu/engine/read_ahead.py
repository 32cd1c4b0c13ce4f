"""Reads a checkpoint into the file cache while torch is imported, so it must not import torch."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from chitu.utils.machine import memory_budget, read_into_file_cache

CHUNK = 32 << 20  # bytes. After each, the thread has to win the GIL back


@contextmanager
def reading_ahead(wait_for_files: Callable[[], Sequence[bytes]]) -> Iterator[None]:
    """It stops with the block, so that the loader has the disk to itself."""
    stop = threading.Event()

    def run() -> None:
        files = wait_for_files()
        limit = memory_budget().amount // 2  # any more might be evicted before it is loaded
        with suppress(OSError):  # if a file is at fault, the loader says so
            read_ahead(files, limit, stop.is_set)

    threading.Thread(target=run, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


def read_ahead(files: Sequence[bytes], limit: int, stopped: Callable[[], bool]) -> None:
    """In order, and at most `limit` bytes in all."""
    for name in files:
        with Path(os.fsdecode(name)).open("rb") as file:
            start, count = 0, CHUNK
            while count == CHUNK and limit and not stopped():
                count = read_into_file_cache(file.fileno(), start, min(CHUNK, limit))
                start, limit = start + count, limit - count
