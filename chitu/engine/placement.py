"""Decides how many threads compute, and on which CPUs."""

import logging
import os
from pathlib import Path

from chitu.config.schema import InferConfig
from chitu.errors import ChituError
from chitu.machine import Budget, cpu_budget

log = logging.getLogger(__name__)

SYSTEM = Path("/sys/devices/system")


def place_rank(config: InferConfig, rank: int = 0) -> list[list[int]]:
    """Binds this process as the config says, and gives the CPUs of each compute thread."""
    allowed = set(range(os.cpu_count() or 1))
    if hasattr(os, "sched_getaffinity"):
        allowed = process_cpus(config.bind_process_to_cpu, os.sched_getaffinity(0), rank, SYSTEM)
        os.sched_setaffinity(0, allowed)  # memory follows: a page goes where it is first touched
    cores = list_cores(config.bind_thread_to_cpu, allowed, SYSTEM)
    budget = min(cpu_budget(), Budget(len(cores), "the physical cores"))
    if config.num_threads != "auto":
        budget = Budget(config.num_threads, "infer.num_threads")
    log.info("compute threads: %d, set by %s", budget.amount, budget.reason)
    if config.bind_thread_to_cpu == "none":
        return [[] for _ in range(budget.amount)]
    return share_cores(cores, budget.amount)


def process_cpus(binding: str, allowed: set[int], rank: int, system: Path) -> set[int]:
    if binding == "numa_near_device":
        raise ChituError(
            "infer.bind_process_to_cpu=numa_near_device needs a GPU; use one_numa_per_rank"
        )
    if binding != "one_numa_per_rank":
        return allowed  # for one rank, auto is the whole machine
    paths = sorted(system.glob("node/node[0-9]*"), key=lambda path: int(path.name[4:]))
    nodes = [cpus for path in paths if (cpus := _cpu_list(path / "cpulist") & allowed)]
    chosen = nodes[rank % len(nodes)] if nodes else allowed
    log.info("bound to the NUMA node of CPUs %s", sorted(chosen))
    return chosen


def list_cores(binding: str, allowed: set[int], system: Path) -> list[list[int]]:
    """The allowed CPUs of each core. Under logical_core, every CPU counts as a core."""
    if binding == "logical_core":
        return [[cpu] for cpu in sorted(allowed)]
    siblings = (
        _cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") & allowed | {cpu}
        for cpu in allowed
    )
    return sorted(map(list, {tuple(sorted(core)) for core in siblings}))


def share_cores(cores: list[list[int]], threads: int) -> list[list[int]]:
    """Each thread gets an equal share, so that engines under a CPU quota don't all crowd core 0."""
    if threads > len(cores):
        return [cores[thread % len(cores)] for thread in range(threads)]
    return [[cpu for core in cores[thread::threads] for cpu in core] for thread in range(threads)]


def _cpu_list(path: Path) -> set[int]:
    """Reads a list such as 0-3,8."""
    spans = [span.split("-") for span in path.read_text().split(",")] if path.exists() else []
    return {cpu for s in spans if s[0].strip() for cpu in range(int(s[0]), int(s[-1]) + 1)}
