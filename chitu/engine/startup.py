"""Puts a rank together from its config."""

import gc
import logging
import socket
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from msgspec import structs

from chitu.checkpoint.architecture import architecture_at_hand, describe
from chitu.config.layout import RankInfo
from chitu.config.schema import Config, InferConfig, MoeConfig
from chitu.engine.core import Engine, Run, on_a_thread
from chitu.engine.executor import Executor, Heartbeat
from chitu.engine.hardware import Hardware, open_hardware
from chitu.engine.memory import MemoryPlan, gib, plan_memory
from chitu.engine.model import UnloadedModel, open_model
from chitu.errors import ChituError
from chitu.kv_transfer.connector import KVConnector, Transferring
from chitu.kv_transfer.scheduler import HandoverScheduler, PipelineHandoverScheduler
from chitu.kv_transfer.transports import InBand, KVTransport, Mooncake
from chitu.layers.mla import Expanded
from chitu.models.base import Decoder
from chitu.models.builder import Target
from chitu.ops.gpu.device import Gpu
from chitu.protocol.cache import CacheLayout, PageGroup
from chitu.protocol.messages import Ready, Request, Sampling, Vocabulary
from chitu.protocol.step import NewRequest, Step
from chitu.runner.drafters import HostDrafter
from chitu.runner.kv_cache import KVCache
from chitu.runner.mtp import MtpDrafter
from chitu.runner.runner import PipelineStageRunner, Runner
from chitu.runner.sampler import SLICE
from chitu.scheduler.block_manager import BlockManager, SkewBlockManager
from chitu.scheduler.parallel import DPScheduler, PipelineScheduler
from chitu.scheduler.policies import Queue, load_policies
from chitu.scheduler.scheduler import Scheduler
from chitu.scheduler.sequence import TokenBudget
from chitu.utils.sockets import WILDCARDS, Sockets
from chitu.weights.loader import load

# MERGED chitu.engine.assembly
# Builds what runs a rank's steps, and tries it on the largest.

log = logging.getLogger(__name__)


def assemble(
    infer: InferConfig,
    model: Decoder,
    plan: MemoryPlan,
    vocabulary: Vocabulary,
    courier: KVConnector | None = None,
) -> Run:
    storage = KVCache(model.ops.device, model.states, plan.layout, infer.slots, plan.cache_dtype)
    run = _runner(infer, model, plan, vocabulary, storage)
    return Transferring(run, model, storage, courier) if courier else run


def _runner(
    infer: InferConfig, model: Decoder, plan: MemoryPlan, vocabulary: Vocabulary, storage: KVCache
) -> Run:
    rows, drafts = plan.max_rows, infer.mtp_size - 1
    # A request has a row for each of MTP's drafts; it has n-gram drafts only now and then.
    always = infer.mtp_size if infer.uses_mtp else 1
    buckets = _buckets(infer, model, rows, {always, infer.mtp_size})
    if not model.head:
        return PipelineStageRunner(model, storage, max_rows=rows, buckets=buckets)
    mtp = None
    if model.predictor:
        own = _buckets(infer, model, rows, {1, infer.mtp_size})
        mtp = MtpDrafter(model, storage.caches, rows, own, drafts)
    drafter = HostDrafter(infer.jump_forward, ngrams=0 if mtp else drafts)
    return Runner(
        model,
        storage,
        max_rows=rows,
        buckets=buckets,
        vocabulary=vocabulary,
        drafter=drafter,
        mtp=mtp,
    )


def _buckets(infer: InferConfig, model: Decoder, max_rows: int, each: set[int]) -> list[int]:
    """The numbers of rows to record, where a request may have any of `each`."""
    ops = model.ops
    if infer.use_cuda_graph is True and not ops.can_record:
        raise ChituError("infer.use_cuda_graph=true needs the native kernels; set it to auto")
    if not (infer.use_cuda_graph and ops.can_record):
        return []
    if not ops.pads:
        return [max_rows]
    batches = {min(batch, infer.slots) for batch in infer.graph_batches}
    return sorted({batch * rows for batch in batches for rows in each})


def warm_up(run: Run, plan: MemoryPlan, slots: int) -> None:
    """Runs the largest step, so that no request waits for memory to be touched or for a compiler.

    The page tables are still blank, so it writes only to page 0, which nobody has yet.
    """
    began = time.perf_counter()
    length = min(plan.max_rows // slots, plan.layout.max_seq_len)
    costliest = Sampling(top_k=2, top_p=0.5)
    request = Request(id=0, prompt=[0] * length, max_tokens=1, sampling=costliest, logprobs=1)
    step = Step(list(range(slots)), [length] * slots, reading=True)
    step.new_requests = [NewRequest(slot, request, [], 0, False) for slot in step.slots]
    step.starts, step.tokens = [0] * slots, [request.prompt] * slots
    run(step).result()
    log.info("warmed up on %d tokens in %.1f s", slots * length, time.perf_counter() - began)


def spare_memory(
    card: Gpu, infer: InferConfig, model: Decoder, plan: MemoryPlan, vocabulary: Vocabulary
) -> int:
    """The bytes that a GPU has left with its graphs captured and the largest step at its peak."""
    groups = tuple(PageGroup(group.window, 1, 1) for group in plan.layout.groups)
    no_cache = replace(plan, layout=structs.replace(plan.layout, groups=groups))
    run = assemble(infer, model, no_cache, vocabulary)
    for _ in range(2):  # the first also joins matrices, which is done only once
        card.release()
        warm_up(run, plan, infer.slots)
    spare = card.memory().amount  # torch keeps what it has had, so this is the peak
    del run
    gc.collect()
    card.release()
    # That step had no drafts to check and no prompt to score. Their logits exist thrice.
    unseen = infer.slots * TokenBudget(infer, 1).most_drafts + SLICE if model.head else 0
    return spare - unseen * model.vocab_size * (4 + 4 + model.ops.dtype.itemsize)


# MERGED chitu.engine.worker
# What a rank needs as part of a router's worker.


def worker_facts(config: Config, model: Decoder, crew: Executor) -> dict[str, str]:
    """What must be alike, for one worker to go on where another left off. All ranks call it."""
    infer, norm = config.infer, model.stack.final_norm
    # Fine-tunes share a config.json, but hardly a norm.
    own = zlib.crc32(norm.weight.value.cpu().numpy().tobytes()) if norm else None
    windows = any(crew.share(any(state.window for state in model.states), bool))
    facts = describe(architecture_at_hand(config)) | {
        "a checksum of the weights": crew.share(own, int | None)[-1],
        "dtype": config.precision,
        "quant": config.quant,
        "keep_dtype_in_checkpoint": config.keep_dtype_in_checkpoint,
        "use_float32_rotary": config.use_float32_rotary,
        "infer.kv_cache_dtype": infer.kv_cache_dtype,
    }
    if config.dp_config.disaggregates:
        facts |= {
            "the transport": config.dp_config.router.pd_disaggregation.transport,
            "whether MTP drafts": infer.uses_mtp,
            "whether latents are expanded": isinstance(model.mixers[0], Expanded),
            "the most drafts, for running state": model.snapshots and infer.rewind,
            "infer.page_size, for a sliding window": windows and infer.page_tokens(model.snapshots),
        }
    return {key: str(value) for key, value in facts.items()}


def open_courier(config: Config, crew: Executor, facts: dict[str, str]) -> KVConnector:
    cluster, how = config.dp_config, config.dp_config.router.pd_disaggregation
    host = crew.host if config.infer.num_nodes > 1 else cluster.scheduler_base_host
    carrier: KVTransport = InBand()
    if how.transport == "mooncake":
        carrier = Mooncake(socket.gethostname() if host in WILDCARDS else host, how)
    return KVConnector(Sockets(cluster.key_file), host, carrier, facts, cluster.timeout)


# MERGED chitu.engine.startup
# Puts a rank together from its config.

ALONE = RankInfo()


@dataclass(frozen=True)
class _Rank:
    config: Config
    crew: Executor
    model: Decoder
    layout: CacheLayout
    run: Run
    facts: dict[str, str]


def start_engine(
    config: Config,
    on_fit: Callable[[], None],
    vocabulary: Callable[[], Vocabulary],
    place: RankInfo = ALONE,
    watch: Heartbeat | None = None,
) -> tuple[Engine, Ready]:
    """Rank 0. Calls `on_fit` before any large download, and `vocabulary` once weights are in."""
    load_policies(config.scheduler.type, seed=0)  # a mistyped name should not wait
    hardware = open_hardware(config, place)
    on_fit()
    rank = _start_rank(hardware, place, vocabulary, watch)
    infer, ops = rank.config.infer, hardware.ops
    ready = Ready(
        max_seq_len=rank.layout.max_seq_len,
        context_reason=_context_reason(infer, rank.model, rank.layout),
        vocab_size=rank.model.vocab_size,
        device=infer.device,
        isa=ops.isa,
        attention=ops.attention,
        cache_tokens=infer.dp_size * rank.layout.groups[0].pages * rank.layout.page_size,
        page_size=rank.layout.page_size,
        lookahead=rank.layout.lookahead,
        facts=rank.facts,
    )
    schedulers = [_scheduler(rank.config, rank.layout, i) for i in range(infer.dp_size)]
    # On CPU, auto is no overlap: the scheduler would only take its time from a compute thread.
    overlap = ops.device.queues if infer.schedule_overlap == "auto" else infer.schedule_overlap
    run = on_a_thread(rank.run) if overlap and not ops.device.queues else rank.run
    return Engine(DPScheduler(schedulers, config.scheduler), rank.crew, run, overlap=overlap), ready


def start_follower(
    config: Config, place: RankInfo, watch: Heartbeat | None
) -> tuple[Executor, Run]:
    rank = _start_rank(open_hardware(config, place), place, lambda: None, watch)
    return rank.crew, rank.run


def _start_rank(
    hardware: Hardware,
    place: RankInfo,
    vocabulary: Callable[[], Vocabulary | None],
    watch: Heartbeat | None,
) -> _Rank:
    config, ops, memory = hardware.config, hardware.ops, hardware.memory
    crew = Executor.join(config, place, hardware.architecture, ops, watch)
    opened = open_model(Target(ops, config, crew.ranks))
    model, config = opened.model, _suited_to(opened.model, config)
    infer, on_gpu = config.infer, config.infer.device == "cuda"
    plan = _agree_on_memory(hardware, opened, crew)
    _load(config, opened, infer.longest(model.context) if on_gpu else plan.layout.max_seq_len)
    known = crew.share(vocabulary(), Vocabulary | None)[0]
    assert known
    if on_gpu:
        assert isinstance(ops.device, Gpu)
        used = memory.amount - spare_memory(ops.device, infer, model, plan, known)
        plan = _agree_on_memory(hardware, opened, crew, working=used - plan.weights)
    _log_memory(hardware, model, plan)
    facts = worker_facts(config, model, crew) if config.dp_config.enabled else {}
    courier = open_courier(config, crew, facts) if config.dp_config.disaggregates else None
    run = assemble(infer, model, plan, known, courier)
    if on_gpu if infer.full_warmup == "auto" else infer.full_warmup:
        warm_up(run, plan, infer.slots)
    crew.share(None, None)  # all are ready
    return _Rank(config, crew, model, plan.layout, run, facts)


def _suited_to(model: Decoder, config: Config) -> Config:
    if config.infer.uses_mtp and not model.lookahead:
        log.warning("this model has no MTP layer, so nothing drafts: try infer.drafter=ngram")
        config = replace(config, infer=replace(config.infer, mtp_size=1))
    if config.infer.moe != MoeConfig() and not model.has_experts:
        log.warning("this model has no experts, so infer.moe has no effect")
    if config.infer.window_cache_ratio != 1 and not any(state.window for state in model.states):
        log.warning("no layer here has a window, so infer.window_cache_ratio has no effect")
    if config.debug.force_moe_balance:
        log.warning("debug.force_moe_balance: routers are overruled, so the text means nothing")
    return config


def _agree_on_memory(
    hardware: Hardware, opened: UnloadedModel, crew: Executor, working: int | None = None
) -> MemoryPlan:
    """One scheduler hands out pages for all: each has every group, as large as the poorest can."""
    own = [state.window for state in opened.model.states]
    windows = [window for each in crew.share(own, list[int | None]) for window in each]
    plan = plan_memory(hardware.config, opened, hardware.memory, windows, working)
    layouts = crew.share(plan.layout, CacheLayout)
    return replace(plan, layout=min(layouts, key=lambda each: sum(g.pages for g in each.groups)))


def _log_memory(hardware: Hardware, model: Decoder, plan: MemoryPlan) -> None:
    infer, layout = hardware.config.infer, plan.layout
    tokens = max(group.pages for group in layout.groups) * layout.page_size
    cache = f"{gib(plan.cache)} for {tokens} tokens"
    if infer.device == "cuda":
        cache = f"{cache}; working memory: {gib(plan.working)}, as measured"
    else:
        cache = f"up to {cache}, touched only as it is used"
    log.info(
        f"weights: {gib(plan.weights)}; {infer.cache_type} cache: {cache}; "
        f"{gib(plan.usable)} usable, set by {hardware.memory.reason}"
    )
    cut = infer.max_seq_len != "auto" and layout.max_seq_len < infer.longest(model.context)
    log.log(
        logging.WARNING if cut else logging.INFO,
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


def _load(config: Config, opened: UnloadedModel, positions: int) -> None:
    began, model, precision = time.perf_counter(), opened.model, opened.precision
    load(opened.weights, model.ops, precision, config.infer.load_threads)
    for rotary in model.rotaries:
        rotary.tabulate(positions, torch.float32 if config.use_float32_rotary else precision.dtype)
    log.info("loaded the weights in %.1f s", time.perf_counter() - began)


def _scheduler(config: Config, layout: CacheLayout, dp_rank: int) -> Scheduler:
    infer, policy = config.infer, config.scheduler
    kind = SkewBlockManager if infer.cache_type == "skew" else BlockManager
    parts = (
        kind(layout, reuse=infer.prefix_cache),
        Queue(load_policies(policy.type, infer.fixed_seed), policy.max_wait),
        TokenBudget(infer, layout.max_seq_len),
        len(range(dp_rank, infer.max_reqs, infer.dp_size)),
        policy.conservativeness,
    )
    hands_over = config.dp_config.disaggregates
    if infer.pp_size == 1:
        return (HandoverScheduler if hands_over else Scheduler)(*parts)
    pipeline = PipelineHandoverScheduler if hands_over else PipelineScheduler
    return pipeline(*parts, stages=infer.pp_size, config=policy.pp_config)
