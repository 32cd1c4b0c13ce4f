"""Puts a rank together from its config."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from chitu.cache.paged import PagedCache
from chitu.cache.skew import SkewCache
from chitu.config.place import Place
from chitu.config.schema import Config, InferConfig, MoeConfig
from chitu.engine.assembly import assemble, spare_memory, warm_up
from chitu.engine.crew import Crew
from chitu.engine.hardware import Hardware, open_hardware
from chitu.engine.loop import Engine, Run, on_a_thread
from chitu.engine.memory import MemoryPlan, gib, plan_memory
from chitu.engine.model import UnloadedModel, open_model
from chitu.engine.watch import Watch
from chitu.engine.worker import open_courier, worker_facts
from chitu.models.builder import Target
from chitu.models.decoder import Decoder
from chitu.ops.gpu.card import Card
from chitu.protocol.messages import Ready, Vocabulary
from chitu.protocol.state import CacheLayout
from chitu.scheduler.balancer import Balancer
from chitu.scheduler.budget import Budget
from chitu.scheduler.handover import HandoverScheduler, PipelineHandoverScheduler
from chitu.scheduler.pipeline import PipelineScheduler
from chitu.scheduler.policies import load_policies
from chitu.scheduler.queue import Queue
from chitu.scheduler.scheduler import Scheduler
from chitu.weights.loader import load

log = logging.getLogger(__name__)

ALONE = Place()


@dataclass(frozen=True)
class _Rank:
    config: Config
    crew: Crew
    model: Decoder
    layout: CacheLayout
    run: Run
    facts: dict[str, str]


def start_engine(
    config: Config,
    on_fit: Callable[[], None],
    vocabulary: Callable[[], Vocabulary],
    place: Place = ALONE,
    watch: Watch | None = None,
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
    return Engine(Balancer(schedulers, config.scheduler), rank.crew, run, overlap=overlap), ready


def start_follower(config: Config, place: Place, watch: Watch | None) -> tuple[Crew, Run]:
    rank = _start_rank(open_hardware(config, place), place, lambda: None, watch)
    return rank.crew, rank.run


def _start_rank(
    hardware: Hardware,
    place: Place,
    vocabulary: Callable[[], Vocabulary | None],
    watch: Watch | None,
) -> _Rank:
    config, ops, memory = hardware.config, hardware.ops, hardware.memory
    crew = Crew.join(config, place, hardware.architecture, ops, watch)
    opened = open_model(Target(ops, config, crew.ranks))
    model, config = opened.model, _suited_to(opened.model, config)
    infer, on_gpu = config.infer, config.infer.device == "cuda"
    plan = _agree_on_memory(hardware, opened, crew)
    _load(config, opened, infer.longest(model.context) if on_gpu else plan.layout.max_seq_len)
    known = crew.share(vocabulary(), Vocabulary | None)[0]
    assert known
    if on_gpu:
        assert isinstance(ops.device, Card)
        used = memory.amount - spare_memory(ops.device, infer, model, plan, known)
        plan = _agree_on_memory(hardware, opened, crew, working=used - plan.weights)
    _log_memory(hardware, model, plan)
    facts = worker_facts(config, model, crew) if config.dp_config.enabled else {}
    courier = open_courier(config, crew, facts) if config.dp_config.disaggregates else None
    run = assemble(infer, model, plan, known, courier)
    if on_gpu if infer.full_warmup == "auto" else infer.full_warmup:
        warm_up(run, plan, infer.seats)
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
    hardware: Hardware, opened: UnloadedModel, crew: Crew, working: int | None = None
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
    kind = SkewCache if infer.cache_type == "skew" else PagedCache
    parts = (
        kind(layout, reuse=infer.prefix_cache),
        Queue(load_policies(policy.type, infer.fixed_seed), policy.max_wait),
        Budget(infer, layout.max_seq_len),
        len(range(dp_rank, infer.max_reqs, infer.dp_size)),
        policy.conservativeness,
    )
    hands_over = config.dp_config.disaggregates
    if infer.pp_size == 1:
        return (HandoverScheduler if hands_over else Scheduler)(*parts)
    pipeline = PipelineHandoverScheduler if hands_over else PipelineScheduler
    return pipeline(*parts, stages=infer.pp_size, config=policy.pp_config)
