"""Shows how far a slow part of start-up has come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import RLock

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[misc]
    """Without tqdm's watching thread, or its lock between processes, which needs /dev/shm."""

    monitor_interval = 0


_Bar.set_lock(RLock())


@contextmanager
def progress(task: str, total: int, unit: str = "B") -> Iterator[Callable[[int], object]]:
    """Gives a function that advances a bar. It shows only on a terminal, and leaves no trace."""
    scaled = unit == "B"
    with _Bar(
        desc=task, total=total, unit=unit, unit_scale=scaled, leave=False, disable=None
    ) as bar:
        yield bar.update


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
