"""Puts a rank together from its config."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from chitu.cache.paged import PagedCache
from chitu.cache.skew import SkewCache
from chitu.config.place import Place
from chitu.config.schema import Config, MoeConfig
from chitu.engine.crew import Crew
from chitu.engine.loop import Engine, Run
from chitu.engine.memory import MemoryPlan, check_node, gib, plan_memory, rank_budget
from chitu.engine.model import architecture_at_hand, open_model
from chitu.engine.placement import place_rank
from chitu.engine.watch import Watch
from chitu.models.builder import Target
from chitu.models.decoder import Decoder
from chitu.ops.interface import Ops
from chitu.ops.select import select_ops
from chitu.protocol.messages import Ready, Request, Vocabulary
from chitu.protocol.state import CacheLayout
from chitu.protocol.step import Seating, Step
from chitu.runner.drafters import Drafter, MtpDrafter, NgramDrafter
from chitu.runner.relay import Relay
from chitu.runner.runner import Runner
from chitu.runner.storage import Storage
from chitu.scheduler.balancer import Balancer
from chitu.scheduler.budget import Budget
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


def start_engine(
    config: Config,
    on_fit: Callable[[], None],
    vocabulary: Callable[[], Vocabulary],
    place: Place = ALONE,
    watch: Watch | None = None,
) -> tuple[Engine, Ready]:
    """Rank 0. Calls `on_fit` before any large download, and `vocabulary` once weights are in."""
    infer = config.infer
    load_policies(config.scheduler.type, infer.seed)  # a mistyped name should not wait for weights
    ops = select_ops(infer.attn_type, place_rank(infer, place))
    check_node(config, architecture_at_hand(config), ops, place)
    on_fit()
    rank = _start_rank(config, place, ops, vocabulary, watch)
    ready = Ready(
        max_seq_len=rank.layout.max_seq_len,
        vocab_size=rank.model.vocab_size,
        device="cpu",
        isa=ops.isa,
        attention=ops.attention,
    )
    schedulers = [_scheduler(rank.config, rank.layout, i) for i in range(infer.dp_size)]
    # On CPU, auto is no overlap: the scheduler would only take its time from a compute thread.
    overlap = infer.schedule_overlap is True
    return Engine(
        Balancer(schedulers, config.scheduler), rank.crew, rank.run, overlap=overlap
    ), ready


def start_follower(config: Config, place: Place, watch: Watch | None) -> tuple[Crew, Run]:
    ops = select_ops(config.infer.attn_type, place_rank(config.infer, place))
    if not place.local_rank:  # or it would wait for a rank 0 that has refused the same job
        check_node(config, architecture_at_hand(config), ops, place)
    rank = _start_rank(config, place, ops, lambda: None, watch)
    return rank.crew, rank.run


def _start_rank(
    config: Config,
    place: Place,
    ops: Ops,
    vocabulary: Callable[[], Vocabulary | None],
    watch: Watch | None,
) -> _Rank:
    crew = Crew.join(config, place, architecture_at_hand(config), ops.isa, watch)
    model, plan = _load_model(Target(ops, config, crew.ranks), crew, place)
    if config.infer.uses_mtp and not model.lookahead:
        log.warning("this model has no MTP layer, so nothing drafts: try infer.drafter=ngram")
        config = replace(config, infer=replace(config.infer, mtp_size=1))
    if config.infer.moe != MoeConfig() and not model.has_experts:
        log.warning("this model has no experts, so infer.moe has no effect")
    if config.debug.force_moe_balance:
        log.warning("debug.force_moe_balance: routers are overruled, so the text means nothing")
    known = crew.share(vocabulary(), Vocabulary | None)[0]
    assert known
    run = _runner(config, model, plan, known)
    if config.infer.full_warmup is True:
        _warm_up(run, plan, config.infer.seats)
    crew.share(None, None)  # all are ready
    return _Rank(config, crew, model, plan.layout, run)


def _load_model(target: Target, crew: Crew, place: Place) -> tuple[Decoder, MemoryPlan]:
    config, infer, memory = target.settings, target.settings.infer, rank_budget(place.local_size)
    opened = open_model(target)
    model = opened.model
    # One scheduler hands out pages for all: each rank has every group, as large as the poorest can.
    own = [state.window for state in model.states]
    windows = [window for each in crew.share(own, list[int | None]) for window in each]
    plan = plan_memory(config, opened, memory, windows)
    layouts = crew.share(plan.layout, CacheLayout)
    layout = min(layouts, key=lambda each: sum(group.pages for group in each.groups))
    log.info(
        f"weights: {gib(plan.weights)}; {infer.cache_type} cache: up to {gib(plan.cache)} for "
        f"{max(group.pages for group in layout.groups) * layout.page_size} tokens, touched only as "
        f"it is used; {gib(plan.usable)} usable, set by {memory.reason}"
    )
    if layout.max_seq_len < min(infer.max_seq_len, model.context):
        log.warning("the cache limits a request to %d tokens", layout.max_seq_len)

    began = time.perf_counter()
    load(opened.weights, target.ops, opened.precision, infer.load_threads)
    angles = torch.float32 if config.use_float32_rotary else opened.precision.dtype
    model.rotary.tabulate(layout.max_seq_len, angles)
    log.info("loaded the weights in %.1f s", time.perf_counter() - began)
    return model, replace(plan, layout=layout)


def _runner(config: Config, model: Decoder, plan: MemoryPlan, vocabulary: Vocabulary) -> Run:
    infer = config.infer
    storage = Storage(model.states, plan.layout, infer.seats, plan.cache_dtype)
    replay = model.ops.can_record if infer.use_cuda_graph == "auto" else infer.use_cuda_graph
    if not model.head:
        return Relay(model, storage, max_rows=plan.max_rows, replay=replay).run
    drafter: Drafter | None = NgramDrafter() if infer.mtp_size > 1 else None
    if model.predictor:
        drafter = MtpDrafter(model, storage.caches, plan.max_rows, replay=replay)
    return Runner(
        model,
        storage,
        max_rows=plan.max_rows,
        vocabulary=vocabulary,
        drafter=drafter,
        drafts=infer.mtp_size - 1,
        jump_forward=infer.jump_forward,
        replay=replay,
    ).run


def _scheduler(config: Config, layout: CacheLayout, dp_rank: int) -> Scheduler:
    infer, policy = config.infer, config.scheduler
    kind = SkewCache if infer.cache_type == "skew" else PagedCache
    parts = (
        kind(layout, reuse=infer.prefix_cache),
        Queue(load_policies(policy.type, infer.seed), policy.max_wait),
        Budget(infer, layout.max_seq_len),
        len(range(dp_rank, infer.max_reqs, infer.dp_size)),
        policy.conservativeness,
    )
    if infer.pp_size == 1:
        return Scheduler(*parts)
    return PipelineScheduler(*parts, stages=infer.pp_size, config=policy.pp_config)


def _warm_up(run: Run, plan: MemoryPlan, seats: int) -> None:
    """Runs the largest step, so that no request waits for working memory to be touched.

    The page tables are still blank, so it writes only to page 0, which nobody has yet.
    """
    began = time.perf_counter()
    length = min(plan.max_rows // seats, plan.layout.max_seq_len)
    request = Request(id=0, prompt=[0] * length, max_tokens=1, logprobs=1)
    step = Step(list(range(seats)), [length] * seats, reading=True)
    step.seatings = [Seating(seat, request, [], 0, False) for seat in step.seats]
    step.starts, step.tokens = [0] * seats, [request.prompt] * seats
    run(step)
    log.info("warmed up on %d tokens in %.1f s", seats * length, time.perf_counter() - began)
