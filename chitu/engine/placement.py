"""Decides how many threads compute, and on which CPUs."""

import logging
import os
from pathlib import Path

from chitu.config.place import Place
from chitu.config.schema import InferConfig
from chitu.errors import ChituError
from chitu.machine import Budget, cpu_budget

log = logging.getLogger(__name__)

SYSTEM, PCI = Path("/sys/devices/system"), Path("/sys/bus/pci/devices")


def device_number(config: InferConfig, place: Place) -> int:
    in_turn = place.ranks_before + place.local_rank
    return config.device_ids[place.rank] if config.device_ids else in_turn


def place_cpu_rank(config: InferConfig, place: Place) -> list[list[int]]:
    """Binds this process as the config says, and gives the CPUs of each compute thread."""
    if (device := device_number(config, place)) >= place.sharers:
        raise ChituError(
            f"infer.device_ids has {device}, but on CPU a node has a device for each of its ranks: "
            f"0 to {place.sharers - 1}"
        )
    quota = cpu_budget()
    domains = numa_domains(config.bind_process_to_cpu, _allowed(), place.sharers, SYSTEM)
    turn, home = divmod(device, len(domains))
    if len(domains) > 1:
        log.info("bound to the NUMA node of CPUs %s", sorted(domains[home]))
        os.sched_setaffinity(0, domains[home])  # memory follows: a page goes where it is touched
    sharers = len(range(home, place.sharers, len(domains)))
    cores = device_cores(
        list_cores(config.bind_thread_to_cpu, domains[home], SYSTEM), turn, sharers
    )

    budget = min(
        Budget(max(quota.amount // place.sharers, 1), quota.reason),
        Budget(len(cores), "the physical cores"),
    )
    if config.num_threads != "auto":
        budget = Budget(config.num_threads, "infer.num_threads")
    among = f" among {place.sharers} ranks" if place.sharers > 1 else ""
    log.info("compute threads: %d, set by %s%s", budget.amount, budget.reason, among)
    if config.bind_thread_to_cpu == "none":
        return [[] for _ in range(budget.amount)]
    return share_cores(cores, budget.amount)


def place_gpu_rank(config: InferConfig, place: Place, bus_id: str, pci: Path = PCI) -> None:
    """Binds this process as the config says. It has one busy thread, which feeds the card."""
    binding, allowed = config.bind_process_to_cpu, _allowed()
    if binding in ("auto", "numa_near_device"):
        cpus = _cpu_list(pci / bus_id / "local_cpulist") & allowed
        if not cpus and binding != "auto":
            raise ChituError(
                f"infer.bind_process_to_cpu={binding}: no allowed CPU is known to be near the GPU "
                f"at {bus_id}; use none"
            )
    else:
        domains = numa_domains(binding, allowed, place.sharers, SYSTEM)
        cpus = domains[(place.ranks_before + place.local_rank) % len(domains)]
    if cpus and cpus != allowed:
        log.info("bound to the NUMA node of CPUs %s", sorted(cpus))
        os.sched_setaffinity(0, cpus)


def numa_domains(binding: str, allowed: set[int], ranks: int, system: Path) -> list[set[int]]:
    """The sets of CPUs that a node's ranks take in turn."""
    if binding == "numa_near_device":
        raise ChituError(
            "infer.bind_process_to_cpu=numa_near_device needs a GPU; use one_numa_per_rank"
        )
    paths = sorted(system.glob("node/node[0-9]*"), key=lambda path: int(path.name[4:]))
    nodes = [cpus for path in paths if (cpus := _cpu_list(path / "cpulist") & allowed)]
    if nodes and (
        binding == "one_numa_per_rank" or (binding == "auto" and ranks % len(nodes) == 0)
    ):
        return nodes
    return [allowed]


def device_cores(cores: list[list[int]], device: int, devices: int) -> list[list[int]]:
    """An equal share. With too few cores to go round, a rank runs wherever there is room."""
    if each := len(cores) // devices:
        return cores[device * each :][:each]
    return [[cpu for core in cores for cpu in core]]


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


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _cpu_list(path: Path) -> set[int]:
    """Reads a list such as 0-3,8."""
    spans = [span.split("-") for span in path.read_text().split(",")] if path.exists() else []
    return {cpu for s in spans if s[0].strip() for cpu in range(int(s[0]), int(s[-1]) + 1)}
