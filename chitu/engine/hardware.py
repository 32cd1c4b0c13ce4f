"""Opens a rank's device: checks that the model fits, binds threads to CPUs, and picks the ops."""

import logging
import os
import tempfile
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import mode
from typing import Any, Literal

import torch

from chitu.checkpoint import architecture_at_hand
from chitu.config.layout import RankInfo
from chitu.config.schema import Config, InferConfig
from chitu.engine.drafting import candidates
from chitu.engine.memory import check_fit, imagine_stages, rank_budget
from chitu.errors import ChituError
from chitu.ops.gpu.device import CudaGpu, Gpu, Interpreter
from chitu.ops.reference import Ops
from chitu.ops.select import select_cpu_ops
from chitu.utils.machine import (
    PCI,
    SYSTEM,
    ResourceLimit,
    allowed_cpus,
    bind_process,
    cpu_budget,
    cpus_near,
    numa_nodes,
    sibling_cpus,
)
from chitu.weights.early import EarlyWeights

log = logging.getLogger(__name__)

_GPU_SETTINGS = (
    "cpu_experts",
    "cuda_graph_bs",
    "cuda_graph_tokens",
    "flashinfer_attention",
    "flashinfer_experts",
    "flashinfer_sampling",
    "symmetric_memory",
    "torch_compile",
    "compile_cache",
)
_CPU_SETTINGS = ("num_threads", "bind_thread_to_cpu", "compress_weights")
_KERNEL_CACHE_VARIABLES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "FLASHINFER_WORKSPACE_BASE",
)


@dataclass(frozen=True)
class Hardware:
    config: Config  # with infer.device resolved
    architecture: dict[str, Any]  # the one that was checked to fit
    ops: Ops
    memory: ResourceLimit  # before anything is loaded
    early: EarlyWeights | None = None  # what has been loaded nevertheless


def open_hardware(
    config: Config, rank_info: RankInfo, early: EarlyWeights | None = None
) -> Hardware:
    config = replace(config, infer=replace(config.infer, device=_device_type(config.infer)))
    gpu, architecture = _open_gpu(config.infer, rank_info), architecture_at_hand(config)
    on_gpu = gpu and config.infer.device == "cuda"
    memory = gpu.memory() if gpu and on_gpu else rank_budget(rank_info.sharers)
    if early and not on_gpu:
        memory = replace(memory, amount=memory.amount + early.size)
    if not rank_info.local_rank:  # the node's others start only if it fits
        check_fit(config, architecture, memory, rank_info.neighbours)
    if not gpu:
        _warn_of_unused(config.infer, _GPU_SETTINGS, "on CPU")
        ops = select_cpu_ops(config.infer.attn_type, place_cpu_rank(config.infer, rank_info))
        return Hardware(config, architecture, ops, memory, early)

    host = None
    if config.infer.cpu_experts:
        host = _ops_for_experts(config.infer, rank_info)
    else:
        _warn_of_unused(config.infer, _CPU_SETTINGS, "on a GPU without infer.cpu_experts")
        # Only loading computes on the CPU, and it has threads of its own.
        sharers = rank_info.sharers * config.infer.load_threads
        torch.set_num_threads(max(cpu_budget().amount // sharers, 1))
    if not config.infer.compile_cache:  # the launcher removes its folder when it ends
        folder = tempfile.mkdtemp(prefix="kernels-", dir=rank_info.folder or None)
        os.environ.update(dict.fromkeys(_KERNEL_CACHE_VARIABLES, folder))
    if not find_spec("triton"):
        raise ChituError(
            'the GPU kernels need Triton: in the clone, run pip install -e ".[triton]"'
        )
    from chitu.ops.gpu.select import ModelTraits, select_gpu_ops  # it imports Triton

    best = next(candidates(config))  # the kernels must suit any drafter that may be chosen
    [stage] = imagine_stages(best, architecture, range(rank_info.rank, rank_info.rank + 1))
    model = stage.model
    # A library takes the commonest shape of attention, and Triton any other.
    heads = mode([mixer.heads for mixer in model.mixers if mixer.heads] or [None])
    windows = frozenset(m.states[0].window for m in model.mixers if heads and m.heads == heads)
    traits = ModelTraits(heads, windows, bool(model.lookahead), model.snapshots, model.has_experts)
    ops = select_gpu_ops(gpu, config, traits)
    ops.host = host
    return Hardware(config, architecture, ops, memory, early)


def _ops_for_experts(infer: InferConfig, rank_info: RankInfo) -> Ops:
    """The CPU kernels of a GPU rank. Its threads are placed as those of a CPU rank would be."""
    binding = (
        "none" if infer.bind_process_to_cpu == "numa_near_device" else infer.bind_process_to_cpu
    )
    on_cpu = replace(infer, device_ids=None, bind_process_to_cpu=binding)
    return select_cpu_ops("auto", place_cpu_rank(on_cpu, rank_info))


def _device_type(infer: InferConfig) -> Literal["cpu", "cuda"]:
    if infer.device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if infer.device == "cuda":
        built = torch.version.cuda or torch.version.hip
        cause = "it sees no GPU: check the driver" if built else "it was built for CPUs alone"
        raise ChituError(f"infer.device=cuda, but this is torch {torch.__version__}, and {cause}")
    return "cpu"


def _open_gpu(infer: InferConfig, rank_info: RankInfo) -> Gpu | None:
    if infer.device == "cuda":
        gpu = CudaGpu(_device_index(infer, rank_info))
        if not infer.cpu_experts or infer.bind_process_to_cpu == "numa_near_device":
            place_gpu_rank(infer, rank_info, gpu.bus_id)
        return gpu
    if infer.attn_type in ("auto", "ref"):
        return None
    if infer.attn_type != "triton":
        raise ChituError(f"infer.attn_type={infer.attn_type} needs a GPU; on CPU, use auto")
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise ChituError(
            "on CPU, infer.attn_type=triton runs only in Triton's interpreter, which is for tests: "
            "set TRITON_INTERPRET=1, or use auto"
        )
    log.warning("running the GPU kernels in Triton's interpreter, which is very slow")
    return Interpreter()


def _warn_of_unused(infer: InferConfig, keys: tuple[str, ...], where: str) -> None:
    for key in keys:
        if getattr(infer, key) != getattr(InferConfig(), key):
            log.warning("infer.%s has no effect %s", key, where)


def _device_index(config: InferConfig, rank_info: RankInfo) -> int:
    default = rank_info.ranks_before + rank_info.local_rank
    return config.device_ids[rank_info.rank] if config.device_ids else default


def place_cpu_rank(config: InferConfig, rank_info: RankInfo) -> list[list[int]]:
    """Binds this process as the config says, and gives the CPUs of each compute thread."""
    if (device := _device_index(config, rank_info)) >= rank_info.sharers:
        raise ChituError(
            f"infer.device_ids has {device}, but on CPU a node has a device for each of its ranks: "
            f"0 to {rank_info.sharers - 1}"
        )
    quota = cpu_budget()
    domains = numa_domains(config.bind_process_to_cpu, allowed_cpus(), rank_info.sharers, SYSTEM)
    turn, domain = divmod(device, len(domains))
    if len(domains) > 1:
        log.info("bound to the NUMA node of CPUs %s", sorted(domains[domain]))
        bind_process(domains[domain])  # memory follows: a page goes where it is touched
    sharers = len(range(domain, rank_info.sharers, len(domains)))
    cores = device_cores(
        list_cores(config.bind_thread_to_cpu, domains[domain], SYSTEM), turn, sharers
    )

    budget = min(
        ResourceLimit(max(quota.amount // rank_info.sharers, 1), quota.reason),
        ResourceLimit(len(cores), "the physical cores"),
    )
    if config.num_threads != "auto":
        budget = ResourceLimit(config.num_threads, "infer.num_threads")
    among = f" among {rank_info.sharers} ranks" if rank_info.sharers > 1 else ""
    log.info("compute threads: %d, set by %s%s", budget.amount, budget.reason, among)
    if config.bind_thread_to_cpu == "none":
        return [[] for _ in range(budget.amount)]
    return share_cores(cores, budget.amount)


def place_gpu_rank(config: InferConfig, rank_info: RankInfo, bus_id: str, pci: Path = PCI) -> None:
    """Binds this process as the config says. It has one busy thread, which feeds the GPU."""
    binding, allowed = config.bind_process_to_cpu, allowed_cpus()
    if binding in ("auto", "numa_near_device"):
        cpus = cpus_near(bus_id, pci) & allowed
        if not cpus and binding != "auto":
            raise ChituError(
                f"infer.bind_process_to_cpu={binding}: no allowed CPU is known to be near the GPU "
                f"at {bus_id}; use none"
            )
    else:
        domains = numa_domains(binding, allowed, rank_info.sharers, SYSTEM)
        cpus = domains[(rank_info.ranks_before + rank_info.local_rank) % len(domains)]
    if cpus and cpus != allowed:
        log.info("bound to the NUMA node of CPUs %s", sorted(cpus))
        bind_process(cpus)


def numa_domains(binding: str, allowed: set[int], ranks: int, system: Path) -> list[set[int]]:
    """The sets of CPUs that a node's ranks are bound to, round robin."""
    if binding == "numa_near_device":
        raise ChituError(
            "infer.bind_process_to_cpu=numa_near_device needs a GPU; use one_numa_per_rank"
        )
    nodes = [cpus for node in numa_nodes(system) if (cpus := node & allowed)]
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
    siblings = (sibling_cpus(cpu, system) & allowed | {cpu} for cpu in allowed)
    return sorted(map(list, {tuple(sorted(core)) for core in siblings}))


def share_cores(cores: list[list[int]], threads: int) -> list[list[int]]:
    """Each thread gets an equal share, so that engines under a CPU quota don't all crowd core 0."""
    if threads > len(cores):
        return [cores[thread % len(cores)] for thread in range(threads)]
    return [[cpu for core in cores[thread::threads] for cpu in core] for thread in range(threads)]
