"""The cores and memory that this process may use, and returning free memory to the system."""

import ctypes
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_M_ARENA_MAX = -8  # glibc's option for mallopt


@dataclass(frozen=True, order=True)
class ResourceLimit:
    amount: int  # cores or bytes
    reason: str  # the tightest limit, as a noun phrase for a log line


def cpu_budget(root: Path = Path("/")) -> ResourceLimit:
    """Usable cores. `root` is the folder that holds proc/ and sys/."""
    if hasattr(os, "sched_getaffinity"):
        budget = ResourceLimit(len(os.sched_getaffinity(0)), "CPU affinity")
    else:
        budget = ResourceLimit(os.cpu_count() or 1, "the machine's cores")
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            # Rounded down: a spinning thread on a fraction of a core gets them all throttled.
            budget = min(
                budget, ResourceLimit(max(1, quota[0] // quota[1]), "the cgroup CPU quota")
            )
    return budget


def memory_budget(root: Path = Path("/")) -> ResourceLimit:
    """Bytes that can still be allocated. File cache counts as free: the kernel gives it back."""
    if available := _table(root / "proc/meminfo").get("MemAvailable:"):
        budget = ResourceLimit(available * 1024, "available memory")
    else:
        installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        budget = ResourceLimit(installed, "installed memory")
    for group in _cgroups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        if limit:
            free = max(0, limit[0] - _memory_held(group))
            budget = min(budget, ResourceLimit(free, "the cgroup memory limit"))
    return budget


def _memory_held(group: Path) -> int:
    used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
    stat = _table(group / "memory.stat")
    # In cgroup v1, only the total_ rows count the group's children.
    cache = sum(
        stat.get(f"total_{row}", stat.get(row, 0)) for row in ("active_file", "inactive_file")
    )
    return max(0, sum(used) - cache)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders, v1 and v2, and their ancestors, whose limits bind it too.

    A container may see its own group mounted as the top one, so some of these may not exist.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """The numbers in a file, less the "max" and -1 that stand for no limit."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows}


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def compact_heap_variables() -> dict[str, str]:
    """Environment variables that keep a child's heap from fragmenting.

    Aligning a tensor leaves small free chunks beside it. If glibc caches those, freed tensors
    never merge, and a busy engine grows by a megabyte a minute.
    The user's own tunables come last, and so win.
    """
    ours = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    return {"GLIBC_TUNABLES": ":".join(filter(None, [ours, os.environ.get("GLIBC_TUNABLES")]))}


def keep_one_heap() -> None:
    """Makes later threads share one glibc arena. Their own would each keep tens of megabytes."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Returns free memory to the system, if the allocator is glibc's."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def no_collections() -> Iterator[None]:
    """For building a large model, where collections would take most of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """For a program's imports. No collection visits what they make, either now or later."""
    gc.disable()
    try:
        yield
    finally:
        resume_collections()


def resume_collections() -> None:
    """Collects only the objects that are made from now on."""
    gc.freeze()
    gc.enable()


def defer_full_collections() -> None:
    """A full one visits every queued request and cached page, which can take a second."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 2**31 - 1)
    resume_collections()


def collect_if_due() -> None:
    """Runs a deferred full collection. The engine calls this when it is idle."""
    if gc.get_count()[2] > 100:
        gc.collect()
