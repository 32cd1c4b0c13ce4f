"""Puts an engine together from its config."""

import logging
import time
from collections.abc import Callable
from typing import Any

import torch

from chitu.cache.paged import PagedCache
from chitu.cache.skew import SkewCache
from chitu.config.checkpoint import fetch_metadata, fetch_weights, read_json
from chitu.config.schema import Config, ModelConfig
from chitu.engine.loop import Engine
from chitu.engine.memory import MemoryPlan, gib, plan_memory
from chitu.engine.placement import place_rank
from chitu.machine import memory_budget
from chitu.models.decoder import Decoder
from chitu.ops.select import select_ops
from chitu.protocol.messages import Ready, Request, Vocabulary
from chitu.protocol.step import Seating, Step
from chitu.runner.runner import Runner
from chitu.runner.storage import Storage
from chitu.scheduler.budget import Budget
from chitu.scheduler.policies import load_policies
from chitu.scheduler.queue import Queue
from chitu.scheduler.scheduler import Scheduler
from chitu.weights.checkpoint import open_checkpoint
from chitu.weights.loader import load_parameters
from chitu.weights.random import random_checkpoint

log = logging.getLogger(__name__)


def start_engine(
    config: Config, on_fit: Callable[[], None], vocabulary: Callable[[], Vocabulary]
) -> tuple[Engine, Ready]:
    """Calls `on_fit` before any large download, and `vocabulary` once the weights are in."""
    infer, models = config.infer, config.models
    queue = Queue(load_policies(config.scheduler.type, infer.seed), config.scheduler.max_wait)
    ops = select_ops(infer.attn_type, place_rank(infer))
    memory = memory_budget()
    by_preset = bool(models.architecture) and not models.ckpt_dir
    plan = plan_memory(
        config, models.architecture if by_preset else _config_json(models), ops, memory
    )
    on_fit()
    if by_preset and not config.debug.skip_model_load:
        plan = plan_memory(config, _config_json(models), ops, memory)
    model, layout = plan.model, plan.layout
    log.info(
        f"weights: {gib(plan.weights)}; {infer.cache_type} cache: {gib(plan.cache)} for "
        f"{max(group.pages for group in layout.groups) * layout.page_size} tokens, touched only as "
        f"it is used; {gib(plan.usable)} usable, set by {memory.reason}"
    )
    if layout.max_seq_len < min(infer.max_seq_len, model.context):
        log.warning("the cache limits a request to %d tokens", layout.max_seq_len)

    dtype = getattr(torch, config.precision)
    _load_weights(model, config, dtype)
    model.rotary.tabulate(layout.max_seq_len, torch.float32 if config.use_float32_rotary else dtype)
    runner = Runner(
        model,
        Storage(model.states, layout, infer.max_reqs, dtype),
        max_rows=plan.max_rows,
        vocabulary=vocabulary(),
        jump_forward=infer.jump_forward,
        replay=ops.can_record if infer.use_cuda_graph == "auto" else infer.use_cuda_graph,
    )
    if infer.full_warmup is True:
        _warm_up(runner, plan, infer.max_reqs)
    cache = (SkewCache if infer.cache_type == "skew" else PagedCache)(
        layout, reuse=infer.prefix_cache
    )
    scheduler = Scheduler(
        cache,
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


def _config_json(models: ModelConfig) -> dict[str, Any]:
    return read_json(fetch_metadata(models.location) / "config.json")


def _load_weights(model: Decoder, config: Config, dtype: torch.dtype) -> None:
    if config.debug.skip_model_load:
        log.warning("debug.skip_model_load: the weights are random, and the text means nothing")
        checkpoint = random_checkpoint(model.parameters, dtype, config.infer.seed)
    else:
        checkpoint = open_checkpoint(fetch_weights(config.models.location))
    began = time.perf_counter()
    load_parameters(
        model.parameters,
        checkpoint,
        model.ops,
        dtype,
        keep_dtype=config.keep_dtype_in_checkpoint,
        threads=config.infer.load_threads,
    )
    log.info("loaded the weights in %.1f s", time.perf_counter() - began)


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
