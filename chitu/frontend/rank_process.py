"""Starts a rank's process, which imports torch while it waits to be told its config.

A server does this before anything else, so this module imports as little as it can.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from chitu.utils.machine import compact_heap_variables
from chitu.utils.processes import ChildProcess


def start_rank_process() -> ChildProcess:
    return ChildProcess("A rank", "chitu.engine", variables=compact_heap_variables())


@contextmanager
def early_rank_process() -> Iterator[ChildProcess]:
    """For a `RankLauncher` to take over. If none has by the end of the block, it is killed."""
    process = start_rank_process()
    try:
        yield process
    finally:
        process.reap(0)
