"""Puts an engine together from its config."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from chitu.cache.paged import PagedCache
from chitu.cache.skew import SkewCache
from chitu.config.schema import Config
from chitu.engine.loop import Engine
from chitu.engine.memory import MemoryPlan, gib, plan_memory
from chitu.engine.model import architecture_at_hand, imagine_model, open_model
from chitu.engine.placement import place_rank
from chitu.machine import memory_budget
from chitu.models.decoder import Decoder
from chitu.ops.select import select_ops
from chitu.protocol.messages import Ready, Request, Vocabulary
from chitu.protocol.step import Seating, Step
from chitu.runner.drafters import Drafter, MtpDrafter, NgramDrafter
from chitu.runner.runner import Runner
from chitu.runner.storage import Storage
from chitu.scheduler.budget import Budget
from chitu.scheduler.policies import load_policies
from chitu.scheduler.queue import Queue
from chitu.scheduler.scheduler import Scheduler
from chitu.weights.loader import load

log = logging.getLogger(__name__)


def start_engine(
    config: Config, on_fit: Callable[[], None], vocabulary: Callable[[], Vocabulary]
) -> tuple[Engine, Ready]:
    """Calls `on_fit` before any large download, and `vocabulary` once the weights are in."""
    infer = config.infer
    queue = Queue(load_policies(config.scheduler.type, infer.seed), config.scheduler.max_wait)
    model, plan = _load_model(config, on_fit)
    if infer.uses_mtp and not model.predictor:
        log.warning("this model has no MTP layer, so nothing drafts: try infer.drafter=ngram")
        infer = replace(infer, mtp_size=1)
    if config.debug.force_moe_balance:
        log.warning("debug.force_moe_balance: routers are overruled, so the text means nothing")

    layout, ops = plan.layout, model.ops
    storage = Storage(model.states, layout, infer.max_reqs, plan.cache_dtype)
    replay = ops.can_record if infer.use_cuda_graph == "auto" else infer.use_cuda_graph
    drafter: Drafter | None = NgramDrafter() if infer.mtp_size > 1 else None
    if model.predictor:
        drafter = MtpDrafter(model, storage.caches, plan.max_rows, replay=replay)
    runner = Runner(
        model,
        storage,
        max_rows=plan.max_rows,
        vocabulary=vocabulary(),
        drafter=drafter,
        drafts=infer.mtp_size - 1,
        jump_forward=infer.jump_forward,
        replay=replay,
    )
    if infer.full_warmup is True:
        _warm_up(runner, plan, infer.max_reqs)

    kind = SkewCache if infer.cache_type == "skew" else PagedCache
    scheduler = Scheduler(
        kind(layout, reuse=infer.prefix_cache),
        queue,
        Budget(infer, layout.max_seq_len),
        seats=infer.max_reqs,
        conservativeness=config.scheduler.conservativeness,
    )
    ready = Ready(
        max_seq_len=layout.max_seq_len,
        vocab_size=model.vocab_size,
        device="cpu",
        isa=ops.isa,
        attention=ops.attention,
    )
    # On CPU, auto is no overlap: the scheduler would only take its time from a compute thread.
    return Engine(scheduler, runner.run, overlap=infer.schedule_overlap is True), ready


def _load_model(config: Config, on_fit: Callable[[], None]) -> tuple[Decoder, MemoryPlan]:
    infer, memory = config.infer, memory_budget()
    ops = select_ops(infer.attn_type, place_rank(infer))
    plan_memory(config, imagine_model(config, architecture_at_hand(config), ops), memory)
    on_fit()
    opened = open_model(config, ops)
    model, plan = opened.model, plan_memory(config, opened, memory)  # exact, this time
    layout = plan.layout
    log.info(
        f"weights: {gib(plan.weights)}; {infer.cache_type} cache: {gib(plan.cache)} for "
        f"{max(group.pages for group in layout.groups) * layout.page_size} tokens, touched only as "
        f"it is used; {gib(plan.usable)} usable, set by {memory.reason}"
    )
    if layout.max_seq_len < min(infer.max_seq_len, model.context):
        log.warning("the cache limits a request to %d tokens", layout.max_seq_len)

    began = time.perf_counter()
    load(opened.weights, ops, opened.precision, infer.load_threads)
    angles = torch.float32 if config.use_float32_rotary else opened.precision.dtype
    model.rotary.tabulate(layout.max_seq_len, angles)
    log.info("loaded the weights in %.1f s", time.perf_counter() - began)
    return model, plan


def _warm_up(runner: Runner, plan: MemoryPlan, seats: int) -> None:
    """Runs the largest step, so that no request waits for working memory to be touched.

    The page tables are still blank, so it writes only to page 0, which nobody has yet.
    """
    began = time.perf_counter()
    length = min(plan.max_rows // seats, plan.layout.max_seq_len)
    request = Request(id=0, prompt=[0] * length, max_tokens=1, logprobs=1)
    seatings = [Seating(seat, request, [], 0, False) for seat in range(seats)]
    runner.run(Step(list(range(seats)), [length] * seats, seatings))
    log.info("warmed up on %d tokens in %.1f s", seats * length, time.perf_counter() - began)
