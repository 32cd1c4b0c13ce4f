"""The cores and memory that this process may use, and returning free memory to the system.

Whatever only Linux has is asked for here, and nowhere else in the package.
"""

import ctypes
import gc
import mmap
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SYSTEM, PCI = Path("/sys/devices/system"), Path("/sys/bus/pci/devices")

_M_ARENA_MAX = -8  # glibc's option for mallopt
_TCP_INFO = struct.Struct("=120xQ16xI")  # tcpi_bytes_acked and tcpi_notsent_bytes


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


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def bind_process(cpus: set[int]) -> None:
    """This thread, and those that it starts later."""
    os.sched_setaffinity(0, cpus)


def numa_nodes(system: Path) -> list[set[int]]:
    """The CPUs of each."""
    paths = sorted(system.glob("node/node[0-9]*"), key=lambda path: int(path.name[4:]))
    return [_cpu_list(path / "cpulist") for path in paths]


def sibling_cpus(cpu: int, system: Path) -> set[int]:
    """Those of the same core, if they are known."""
    return _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")


def cpus_near(bus_id: str, pci: Path) -> set[int]:
    return _cpu_list(pci / bus_id / "local_cpulist")


def _cpu_list(path: Path) -> set[int]:
    """Reads a list such as 0-3,8."""
    spans = [span.split("-") for span in path.read_text().split(",")] if path.exists() else []
    return {cpu for s in spans if s[0].strip() for cpu in range(int(s[0]), int(s[-1]) + 1)}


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


def data_bytes() -> int:
    """What this process has of its data and stack. Raises OSError where there is no /proc."""
    return int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE


def prefer_huge_pages(memory: mmap.mmap, start: int, size: int) -> None:
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel without them
            memory.madvise(mmap.MADV_HUGEPAGE, start, size)


def give_back(memory: mmap.mmap, start: int, size: int) -> None:
    """Frees the whole pages among these bytes."""
    first = start + -start % mmap.PAGESIZE
    if (size := (start + size - first) // mmap.PAGESIZE * mmap.PAGESIZE) <= 0:
        return
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # or Linux would refill them, to make huge pages again
        with suppress(OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE, first, size)
    memory.madvise(mmap.MADV_DONTNEED, first, size)


def has_gpu_driver() -> bool:
    """NVIDIA's, AMD's or WSL's. Only torch can say whether it has a GPU to use."""
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def lower_thread_priority() -> None:
    if sys.platform == "linux":  # elsewhere it would be the whole process's
        with suppress(OSError):  # a sandbox may refuse
            os.nice(10)


def read_into_file_cache(descriptor: int, start: int, size: int) -> int:
    """Returns how many bytes there were. None is copied, so a cached file costs next to nothing."""
    with Path(os.devnull).open("wb") as nowhere:
        return os.sendfile(nowhere.fileno(), descriptor, start, size)


def drop_from_file_cache(descriptor: int) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def open_anonymous_file() -> tuple[int, str]:
    """A file in memory: its descriptor, and a path by which other processes can open it."""
    descriptor = os.memfd_create("chitu")
    return descriptor, f"/proc/{os.getpid()}/fd/{descriptor}"


def lasting_path(path: str) -> str:
    """One that this process can open even once the file is removed, where there are such.

    It is that of a descriptor, which is never closed: a later file could take its number.
    """
    if not Path("/proc/self/fd").is_dir():
        return path
    return f"/proc/self/fd/{os.open(path, os.O_RDWR | os.O_CREAT, 0o600)}"


def tcp_progress(connection: socket.socket) -> tuple[int, int]:
    """The bytes that the peer has acknowledged, and those that are not yet sent."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    acknowledged, unsent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
    return acknowledged, unsent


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
