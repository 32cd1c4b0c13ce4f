"""Builds a rank from its config: the model, its KV cache, the runner, and rank 0's scheduler."""

import gc
import logging
import socket
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from chitu.checkpoint import architecture_at_hand, describe
from chitu.checkpoint.pooling import read_pipeline
from chitu.config.layout import RankInfo
from chitu.config.schema import Config, InferConfig
from chitu.distributed.group import Ranks
from chitu.distributed.rendezvous import ControlChannel
from chitu.engine.core import Engine
from chitu.engine.drafting import check_same_tokens, choose_drafter, host_drafter
from chitu.engine.executor import ControlPlane, Executor, in_background
from chitu.engine.hardware import Hardware, open_hardware
from chitu.engine.images import load_tower, tower_costs
from chitu.engine.lora import build_lora_runner
from chitu.engine.memory import MemoryPlan, draft_cache_layout, plan_memory
from chitu.engine.model import UnloadedModel, load_weights, open_model
from chitu.engine.page_files import open_page_files
from chitu.engine.pooling import start_pooling_engine
from chitu.errors import ChituError
from chitu.kv_transfer.connector import PDConnector
from chitu.kv_transfer.disk import DiskConnector, PageFiles
from chitu.kv_transfer.disk_scheduler import DiskSchedulerConnector
from chitu.kv_transfer.scheduler import PDSchedulerConnector
from chitu.kv_transfer.staging import StagingBuffer, open_staging
from chitu.kv_transfer.transports import KVExchange, KVTransport, MooncakeTransport, ZmqTransport
from chitu.layers.mla import ExpandedMLA
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.models.towers import Tower
from chitu.ops.device import Device
from chitu.ops.gpu.device import Gpu
from chitu.protocol.cache import CacheLayout, PageGroup
from chitu.protocol.messages import TEXT_ONLY, Ready, Request, Sampling, Vocabulary
from chitu.protocol.step import NewRequest, Step, StepRunner
from chitu.runner.drafters.chain import DrafterChain, JumpForwardDrafter
from chitu.runner.drafters.mtp import MtpDrafter
from chitu.runner.graph import Graph, GraphRunner
from chitu.runner.images import ImageRunner
from chitu.runner.kv_cache import KVCache
from chitu.runner.profiler import Profiler
from chitu.runner.runner import KVConnector, PipelineStageRunner, Runner, with_connector
from chitu.runner.sampler import PROMPT_LOGITS_ROWS
from chitu.runner.state import Drafter
from chitu.scheduler.block_manager import BlockManager, SkewBlockManager
from chitu.scheduler.budget import TokenBudget
from chitu.scheduler.drafting import DraftBudget
from chitu.scheduler.images import NO_TOWER
from chitu.scheduler.policies import WaitingQueue, load_policies
from chitu.scheduler.scheduler import DPScheduler, PipelineScheduler, Scheduler, SchedulerConnector
from chitu.utils.progress import gib
from chitu.utils.sockets import WILDCARDS, Sockets
from chitu.weights.early import EarlyWeights

log = logging.getLogger(__name__)

_ONLY_RANK = RankInfo()


def start_engine(
    config: Config,
    on_fit: Callable[[], None],
    get_vocabulary: Callable[[], Vocabulary],
    rank_info: RankInfo = _ONLY_RANK,
    start_heartbeat: Callable[[ControlChannel], None] | None = None,
    early: EarlyWeights | None = None,
) -> tuple[Engine, Ready]:
    """Starts rank 0. Calls `on_fit` before any large download, and `get_vocabulary` after."""
    profiler = Profiler(config.debug, rank_info.rank)
    load_policies(config.scheduler.type, seed=0)  # refuses a mistyped name before the long wait
    if read_pipeline(config):
        return start_pooling_engine(config, on_fit, get_vocabulary, rank_info, profiler, early)
    hardware = open_hardware(config, rank_info, early)
    on_fit()
    rank = _start_rank(hardware, rank_info, profiler, get_vocabulary, start_heartbeat)
    infer, layout, ops = rank.config.infer, rank.layout, hardware.ops

    schedulers = [_build_scheduler(rank, i) for i in range(infer.dp_size)]
    # On CPU, auto means no overlap: the scheduler would only take time from a compute thread.
    overlap = ops.device.is_async if infer.schedule_overlap == "auto" else infer.schedule_overlap
    runner = in_background(rank.runner) if overlap and not ops.device.is_async else rank.runner
    engine = Engine(
        DPScheduler(schedulers, config.scheduler),
        Executor(rank.control, runner),
        profiler,
        queue_depth=max(infer.pp_size, 2 if overlap else 1),
    )
    return engine, Ready(
        max_seq_len=layout.max_seq_len,
        context_reason=_context_reason(infer, rank.model, layout),
        vocab_size=rank.model.vocab_size,
        device=infer.device,
        isa=ops.isa,
        attention=ops.attention,
        slots=infer.total_slots,
        cache_tokens=infer.dp_size * layout.groups[0].pages * layout.page_size,
        page_size=layout.page_size,
        lookahead=layout.lookahead,
        lora_slots=infer.lora_slots,
        images=None if isinstance(rank.tower, str) else rank.tower.spec,
        no_images=rank.tower if isinstance(rank.tower, str) else "",
        facts=rank.facts,
    )


def start_follower(
    config: Config,
    rank_info: RankInfo,
    start_heartbeat: Callable[[ControlChannel], None] | None = None,
) -> Executor:
    """Starts any other rank."""
    profiler = Profiler(config.debug, rank_info.rank)
    hardware = open_hardware(config, rank_info)
    rank = _start_rank(hardware, rank_info, profiler, lambda: None, start_heartbeat)
    return Executor(rank.control, rank.runner)


@dataclass(frozen=True)
class _Rank:
    config: Config  # with its device and its drafter decided
    control: ControlPlane
    model: Decoder
    layout: CacheLayout
    runner: StepRunner
    facts: dict[str, str]
    page_files: PageFiles | None
    tower: Tower | str  # or why it takes no images


def _start_rank(
    hardware: Hardware,
    rank_info: RankInfo,
    profiler: Profiler,
    get_vocabulary: Callable[[], Vocabulary | None],
    start_heartbeat: Callable[[ControlChannel], None] | None,
) -> _Rank:
    config, ops = hardware.config, hardware.ops
    if isinstance(ops.device, Gpu):
        from chitu.engine.self_check import check_gpu  # it imports Triton

        check_gpu(hardware)
    control = ControlPlane.connect(config, rank_info, hardware.architecture, ops, start_heartbeat)
    config, unloaded = _open_with_drafter(hardware, control)
    hardware, model = replace(hardware, config=config), unloaded.model
    infer, on_gpu = config.infer, config.infer.device == "cuda"
    _warn_of_unused(config, model)

    plan = _agree_on_memory(hardware, unloaded, control)
    files = None
    if infer.prefix_cache_dir:
        files = open_page_files(config, hardware, model, plan.layout, rank_info.rank)
    positions = infer.longest(model.context) if on_gpu else plan.layout.max_seq_len
    load_weights(config, unloaded, positions, hardware.early)
    if draft := unloaded.draft:
        load_weights(config, draft, draft_cache_layout(draft.model).max_seq_len)
    tower = load_tower(config, unloaded)
    _check_same_draft(unloaded, control)
    vocabulary = control.all_gather(get_vocabulary(), Vocabulary | None)[0]
    assert vocabulary
    # Before the measurement, so that the KV cache leaves room for the staging buffer.
    transport, staging = _open_kv_transport(config, control, ops.device)
    if on_gpu:  # the measured working memory replaces the estimate
        free = _measure_free_memory(config, unloaded, plan, vocabulary, profiler)
        working = hardware.memory.amount - free - plan.weights
        plan = _agree_on_memory(hardware, unloaded, control, working)
    _log_memory(hardware, model, plan)

    facts = _worker_facts(config, model, control, tower) if config.dp_config.enabled else {}
    connect: Callable[[KVCache], KVConnector] | None = None
    if transport:
        exchange = _open_kv_exchange(config, control, transport, facts)
        connect = partial(PDConnector, model, exchange=exchange, staging=staging, profiler=profiler)
    elif files:
        connect = partial(DiskConnector, ops.device, files=files)
    seeing = None if isinstance(tower, str) else tower
    runner = build_runner(config, unloaded, plan, vocabulary, profiler, connect, seeing)
    if on_gpu if infer.full_warmup == "auto" else infer.full_warmup:
        _warm_up(runner, plan, infer.slots, every_size=on_gpu)
    control.barrier()
    profiler.start(ops)
    return _Rank(config, control, model, plan.layout, runner, facts, files, tower)


def _open_with_drafter(hardware: Hardware, control: ControlPlane) -> tuple[Config, UnloadedModel]:
    """The config names the drafter that was chosen. A collective."""

    def open_draft(draft: Config) -> UnloadedModel:
        check_same_tokens(hardware.config, draft)
        return open_model(BuildContext(hardware.ops, draft, Ranks()))

    choice = choose_drafter(
        hardware.config,
        hardware.memory.amount,
        lambda config: [open_model(BuildContext(hardware.ops, config, control.ranks))],
        open_draft,
        lambda problem: control.all_gather(problem, str | None),
    )
    refused = hardware.config.infer.drafter == "mtp" and choice.passed_over
    log.log(logging.WARNING if refused else logging.INFO, "drafter: %s", choice)
    return choice.config, choice.stages[0]


def _build_scheduler(rank: _Rank, dp_rank: int) -> Scheduler:
    infer, settings, layout = rank.config.infer, rank.config.scheduler, rank.layout
    kind = SkewBlockManager if infer.cache_type == "skew" else BlockManager
    manager = kind(layout, prefix_cache=infer.prefix_cache)
    connector: SchedulerConnector | None = None
    if rank.config.dp_config.disaggregates:
        connector = PDSchedulerConnector()
    elif rank.page_files:
        connector = DiskSchedulerConnector(manager, rank.page_files.has, settings.max_wait)
    tower = NO_TOWER
    if not isinstance(rank.tower, str):
        tower = tower_costs(rank.model, rank.tower, caches=infer.prefix_cache)
    pipelined = partial(PipelineScheduler, stages=infer.pp_size, config=settings.pp_config)
    build: Callable[..., Scheduler] = pipelined if infer.pp_size > 1 else Scheduler
    return build(
        manager,
        WaitingQueue(load_policies(settings.type, infer.fixed_seed), settings.max_wait),
        TokenBudget(infer, layout.max_seq_len),
        DraftBudget(infer),
        slots=len(range(dp_rank, infer.total_slots, infer.dp_size)),
        conservativeness=settings.conservativeness,
        connector=connector,
        tower=tower,
        lora_slots=infer.lora_slots,
    )


def build_runner(
    config: Config,
    unloaded: UnloadedModel,
    plan: MemoryPlan,
    vocabulary: Vocabulary,
    profiler: Profiler,
    connect: Callable[[KVCache], KVConnector] | None = None,
    tower: Tower | None = None,
) -> StepRunner:
    """Allocates the KV cache, records the graphs, and returns this rank's runner."""
    infer, model = config.infer, unloaded.model
    kv_cache = KVCache(model.ops, model.states, plan.layout, infer.slots, plan.cache_dtype)
    # With MTP and a fixed number, a request always has a row for each draft.
    most_rows = 1 + infer.max_drafts
    usual_rows = most_rows if infer.uses_mtp and infer.mtp_size != "auto" else 1
    buckets = _graph_buckets(infer, model, plan.max_rows, {usual_rows, most_rows})
    prompt_buckets = {min(rows, plan.max_rows) for rows in infer.graph_tokens}
    prompt_buckets = prompt_buckets if buckets and model.ops.pads else set()

    def graph_of(own: Decoder) -> Graph:
        caches, rows = kv_cache.caches, plan.max_rows
        shifts = bool(tower and tower.mrope_section)
        return GraphRunner(
            own, own.forward, caches, rows, buckets, prompt_buckets, shifts_rotary=shifts
        )

    lora = (
        build_lora_runner(config, unloaded, plan.max_rows, graph_of) if infer.lora_slots else None
    )
    graph = lora or graph_of(model)
    images, dtype = None, unloaded.precision.dtype
    if tower:
        graph = images = ImageRunner(model, tower, graph, dtype)
    runner: StepRunner
    if model.head:
        drafter = _build_drafter(
            config, unloaded, kv_cache, plan.max_rows, vocabulary.size, profiler
        )
        runner = Runner(model, graph, kv_cache, vocabulary, drafter, profiler)
    else:
        runner = PipelineStageRunner(graph, kv_cache, profiler)
    runner = lora.around(runner) if lora else runner
    runner = images.around(runner) if images else runner
    return with_connector(runner, connect(kv_cache)) if connect else runner


def _build_drafter(
    config: Config,
    unloaded: UnloadedModel,
    kv_cache: KVCache,
    max_rows: int,
    vocab_size: int,
    profiler: Profiler,
) -> Drafter:
    infer, model, max_drafts = config.infer, unloaded.model, config.infer.max_drafts
    drafters: list[Drafter] = [JumpForwardDrafter()] if infer.jump_forward else []
    if model.mtp:
        buckets = _graph_buckets(infer, model, max_rows, {1, 1 + max_drafts})
        drafters.append(MtpDrafter(model, kv_cache.caches, max_rows, buckets, max_drafts, profiler))
    elif max_drafts:
        drafters.append(host_drafter(config, unloaded, kv_cache, vocab_size))
    return DrafterChain(drafters)


def _graph_buckets(
    infer: InferConfig, model: Decoder, max_rows: int, rows_per_request: set[int]
) -> list[int]:
    """The row counts to record a graph for."""
    ops = model.ops
    if infer.use_cuda_graph is True and not ops.can_record:
        raise ChituError("infer.use_cuda_graph=true needs the native kernels; set it to auto")
    if not (infer.use_cuda_graph and ops.can_record):
        return []
    if not ops.pads:  # one recording serves any row count
        return [max_rows]
    batch_sizes = {min(size, infer.slots) for size in infer.graph_batches}
    return sorted({size * rows for size in batch_sizes for rows in rows_per_request})


def _warm_up(runner: StepRunner, plan: MemoryPlan, slots: int, *, every_size: bool = False) -> None:
    """Runs the largest step, so that no request waits for page faults or for a compiler.

    A GPU picks its kernels by the size of a step, so it also runs ever more, and ever longer,
    prompts. The page tables are still zero, so all write only to page 0, which no request has yet.
    """
    began, longest = time.perf_counter(), min(plan.max_rows, plan.layout.max_seq_len)
    shapes = [(slots, min(plan.max_rows // slots, longest))]  # requests, and tokens of each
    if every_size:
        shapes += [(1 << power, 1) for power in range(slots.bit_length())]
        shapes += [(slots, size) for size in (1, 2, 4) if size < shapes[0][1]]  # as with drafts
        shapes += [(1, max(longest >> power, 1)) for power in range(longest.bit_length())]
    costliest = Sampling(top_k=2, top_p=0.5)
    for count, length in shapes:
        request = Request(id=0, prompt=[0] * length, max_tokens=1, sampling=costliest, logprobs=1)
        step = Step(list(range(count)), [length] * count, has_prefill=True)
        step.new_requests = [NewRequest(slot, request, [], 0, False) for slot in step.slots]
        step.starts, step.tokens = [0] * count, [request.prompt] * count
        runner(step).result()
    tokens = sum(count * length for count, length in shapes)
    log.info("warmed up on %d tokens in %.1f s", tokens, time.perf_counter() - began)


def _measure_free_memory(
    config: Config,
    unloaded: UnloadedModel,
    plan: MemoryPlan,
    vocabulary: Vocabulary,
    profiler: Profiler,
) -> int:
    """The bytes that a GPU has free with its graphs captured and the largest step at its peak."""
    infer, model = config.infer, unloaded.model
    gpu = model.ops.device
    assert isinstance(gpu, Gpu)
    groups = tuple(PageGroup(group.window, 1, 1) for group in plan.layout.groups)
    no_cache = replace(plan, layout=structs.replace(plan.layout, groups=groups))
    runner = build_runner(config, unloaded, no_cache, vocabulary, profiler)
    for _ in range(2):  # the first run also fuses matrices, which happens only once
        gpu.release()
        _warm_up(runner, plan, infer.slots)
    free = gpu.memory().amount  # torch's allocator keeps what it has had, so this is at the peak
    del runner
    gc.collect()
    gpu.release()
    # That step verified no drafts and scored no prompt. Their logits exist in three copies.
    rows = infer.slots * TokenBudget(infer, 1).max_drafts + PROMPT_LOGITS_ROWS if model.head else 0
    return free - rows * model.vocab_size * (4 + 4 + model.ops.dtype.itemsize)


def _agree_on_memory(
    hardware: Hardware, unloaded: UnloadedModel, control: ControlPlane, working: int | None = None
) -> MemoryPlan:
    """One scheduler allocates pages for all ranks, so all take the smallest rank's layout."""
    own = [state.window for state in unloaded.model.states]
    windows = [window for each in control.all_gather(own, list[int | None]) for window in each]
    plan = plan_memory(hardware.config, unloaded, hardware.memory, windows, working)
    layouts = control.all_gather(plan.layout, CacheLayout)
    return replace(plan, layout=min(layouts, key=lambda each: sum(g.pages for g in each.groups)))


def _warn_of_unused(config: Config, model: Decoder) -> None:
    """Of the settings that do nothing for this model."""
    for key in ("moe", "cpu_experts"):
        if getattr(config.infer, key) != getattr(InferConfig(), key) and not model.has_experts:
            log.warning("this model has no experts, so infer.%s has no effect", key)
    if config.infer.window_cache_ratio != 1 and not any(state.window for state in model.states):
        log.warning("no layer here has a window, so infer.window_cache_ratio has no effect")
    if config.debug.force_moe_balance:
        log.warning("debug.force_moe_balance: routers are overruled, so the text means nothing")


def _log_memory(hardware: Hardware, model: Decoder, plan: MemoryPlan) -> None:
    infer, layout = hardware.config.infer, plan.layout
    tokens = max(group.pages for group in layout.groups) * layout.page_size
    cache = f"{gib(plan.cache)} for {tokens} tokens"
    if infer.device == "cuda":
        cache = f"{cache}; working memory: {gib(plan.working)}, as measured"
    else:
        cache = f"up to {cache}, touched only as it is used"
    on_host = f", and {gib(plan.host_weights)} in host memory" if plan.host_weights else ""
    drafter = f"; drafter: {gib(plan.drafter)}" if plan.drafter else ""
    log.info(
        f"weights: {gib(plan.weights)}{on_host}{drafter}; {infer.cache_type} cache: {cache}; "
        f"{gib(plan.usable)} usable, set by {hardware.memory.reason}"
    )
    shortened = infer.max_seq_len != "auto" and layout.max_seq_len < infer.longest(model.context)
    log.log(
        logging.WARNING if shortened else logging.INFO,
        "a request may have %d tokens: %s",
        layout.max_seq_len,
        _context_reason(infer, model, layout),
    )


def _context_reason(infer: InferConfig, model: Decoder, layout: CacheLayout) -> str:
    if layout.max_seq_len == model.context:
        return "the model's own context, which infer.max_seq_len can't exceed"
    if layout.max_seq_len == infer.max_seq_len:
        return f"set by infer.max_seq_len, of the model's {model.context}"
    return (
        f"as many as the cache holds, where infer.max_seq_len={infer.max_seq_len} "
        f"would allow {infer.longest(model.context)}"
    )


def _checksum(model: Decoder) -> int | None:
    """Fine-tunes of one model share a config.json, but their final norms differ."""
    norm = model.stack.final_norm
    return zlib.crc32(norm.weight.value.cpu().numpy().tobytes()) if norm else None


def _check_same_draft(unloaded: UnloadedModel, control: ControlPlane) -> None:
    """Each node names its own copy, and ranks that drafted differently would hang. A collective."""
    draft = unloaded.draft
    own = f"{_checksum(draft.model)} {draft.weights.size}" if draft else None
    if len(set(control.all_gather(own, str | None)) - {None}) > 1:
        raise ChituError("the nodes have different draft models: check infer.draft_model on each")


def _worker_facts(
    config: Config, model: Decoder, control: ControlPlane, tower: Tower | str
) -> dict[str, str]:
    """What a router's workers must agree on, to continue each other's requests. A collective."""
    infer, checksum = config.infer, _checksum(model)
    windows = any(control.all_gather(any(state.window for state in model.states), bool))
    facts = describe(architecture_at_hand(config)) | {
        "a checksum of the weights": control.all_gather(checksum, int | None)[-1],
        "dtype": config.precision,
        "quant": config.quant,
        "keep_dtype_in_checkpoint": config.keep_dtype_in_checkpoint,
        "use_float32_rotary": config.use_float32_rotary,
        "infer.kv_cache_dtype": infer.kv_cache_dtype,
        "the rotary scaling, which infer.max_seq_len may choose": model.ropes,
    }
    if tower != TEXT_ONLY:
        facts["the most tokens of an image"] = (
            0 if isinstance(tower, str) else tower.spec.max_tokens
        )
    if config.dp_config.disaggregates:
        facts |= {
            "the transport": config.dp_config.router.pd_disaggregation.transport,
            "whether MTP drafts": infer.uses_mtp,
            "whether latents are expanded": any(isinstance(m, ExpandedMLA) for m in model.mixers),
            "the most drafts, for running state": model.snapshots and infer.rewind,
            "infer.page_size, for a sliding window": windows and infer.page_tokens(model.snapshots),
        }
    return {key: str(value) for key, value in facts.items()}


def _kv_host(config: Config, control: ControlPlane) -> str:
    return control.host if config.infer.num_nodes > 1 else config.dp_config.scheduler_base_host


def _open_kv_transport(
    config: Config, control: ControlPlane, device: Device
) -> tuple[KVTransport | None, StagingBuffer | None]:
    host, pd_config = _kv_host(config, control), config.dp_config.router.pd_disaggregation
    if not config.dp_config.disaggregates:
        return None, None
    if pd_config.transport == "zmq":
        return ZmqTransport(), None
    transport = MooncakeTransport(socket.gethostname() if host in WILDCARDS else host, pd_config)
    size = _staging_size(config, device)
    return transport, open_staging(device, transport, size) if size else None


def _staging_size(config: Config, device: Device) -> int:
    if not (config.infer.device == "cuda" and isinstance(device, Gpu)):
        return 0
    device.release()
    fraction = config.dp_config.router.pd_disaggregation.mooncake_gpu_fraction
    return int(fraction * device.memory().amount)


def _open_kv_exchange(
    config: Config, control: ControlPlane, transport: KVTransport, facts: dict[str, str]
) -> KVExchange:
    cluster, host = config.dp_config, _kv_host(config, control)
    return KVExchange(Sockets(cluster.key_file), host, transport, facts, cluster.timeout)
