"""Builds the engine of a model that embeds or scores. It has one rank, no cache and no sampler."""

import logging
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

import torch

from chitu.checkpoint.pooling import answer_tokens
from chitu.config.layout import Layout, RankInfo
from chitu.config.schema import Config, InferConfig, SchedulerConfig
from chitu.distributed.group import Ranks
from chitu.engine.core import Engine
from chitu.engine.executor import ControlPlane, Executor, in_background
from chitu.engine.hardware import open_hardware
from chitu.engine.memory import MemoryPlan, longest_text, plan_memory
from chitu.engine.model import load_weights, open_model
from chitu.errors import ChituError
from chitu.layers.pooler import YesNo
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.ops.gpu.device import Gpu
from chitu.ops.reference import Ops
from chitu.protocol.messages import Pooling, Ready, Request, Vocabulary
from chitu.protocol.step import StepRunner
from chitu.runner.pooling import PoolingRunner
from chitu.runner.profiler import Profiler
from chitu.scheduler.pooling import PoolingScheduler
from chitu.utils.progress import gib
from chitu.weights.early import EarlyWeights

log = logging.getLogger(__name__)

_OF_GENERATION = (
    *("cache_type", "page_size", "prefix_cache", "prefix_cache_dir", "prefix_cache_gib"),
    *("kv_cache_dtype", "static_memory_fraction", "window_cache_ratio", "num_blocks"),
    *("max_total_tokens", "cuda_graph_bs", "cuda_graph_tokens", "flashinfer_sampling"),
    *("drafter", "draft_model", "mtp_path", "jump_forward", "mla_absorb"),
)
_BFLOAT16_BUILDS = ("avx512_bf16", "amx", "neon_bf16")  # the others widen a key at every use


def without_generation(config: Config) -> Config:
    """Refuses the settings that such a model can't honour, and drops those of no concern."""
    infer, name = config.infer, config.models.name
    if Layout.of(infer).world > 1:
        raise ChituError(
            f"{name} embeds or scores, which takes one rank: leave infer.tp_size, pp_size and "
            "dp_size at 1"
        )
    if config.dp_config.enabled:
        raise ChituError(f"{name} embeds or scores, so it can't be a router's worker")
    if infer.lora_slots:
        raise ChituError(f"{name} embeds or scores, so it takes no LoRA adapters: merge them first")
    defaults = {key: getattr(InferConfig(), key) for key in _OF_GENERATION}
    unused = [f"infer.{key}" for key, value in defaults.items() if getattr(infer, key) != value]
    unused += ["infer.mtp_size"] * (infer.mtp_size not in ("auto", 1))
    for key in ("type", "conservativeness", "max_wait"):
        read = attrgetter(key)
        unused += [f"scheduler.{key}"] * (read(config.scheduler) != read(SchedulerConfig()))
    for key in unused:
        log.warning("%s generates nothing and keeps no cache, so %s has no effect", name, key)
    return replace(config, infer=replace(infer, mtp_size=1, **defaults))


def start_pooling_engine(
    config: Config,
    on_fit: Callable[[], None],
    get_vocabulary: Callable[[], Vocabulary],
    rank_info: RankInfo,
    profiler: Profiler,
    early: EarlyWeights | None,
) -> tuple[Engine, Ready]:
    hardware = open_hardware(without_generation(config), rank_info, early)
    config, infer, ops = hardware.config, hardware.config.infer, hardware.ops
    recorded = ops.can_record and not ops.pads  # a GPU's graph would pad, and texts vary too much
    if infer.use_cuda_graph is True and not recorded:
        raise ChituError("for this model, infer.use_cuda_graph=true needs the native CPU kernels")
    on_fit()
    if isinstance(ops.device, Gpu):
        from chitu.engine.self_check import check_gpu  # it imports Triton

        check_gpu(hardware)
    unloaded = open_model(BuildContext(ops, config, Ranks()))
    model, plan = unloaded.model, plan_memory(config, unloaded, hardware.memory)
    pooler = model.pooler
    assert pooler
    longest, reason = plan.layout.max_seq_len, _context_reason(infer, model, plan)
    load_weights(config, unloaded, longest, early)
    for stage in pooler.stages:
        if isinstance(stage, YesNo):
            stage.choose(*answer_tokens(config, pooler.pipeline))
    get_vocabulary()  # only a sampler needs it, but the front sends it
    log.info("weights: %s; working memory: up to %s", gib(plan.weights), gib(plan.working))
    log.info("a text may have %d tokens: %s", longest, reason)

    runner: StepRunner = PoolingRunner(
        model,
        plan.layout,
        _cache_dtype(ops, plan),
        profiler,
        max_rows=plan.max_rows,
        max_texts=infer.slots,
        recorded=recorded and bool(infer.use_cuda_graph),
    )
    tokens = min(infer.chunk or longest, plan.max_rows)
    if infer.device == "cuda" if infer.full_warmup == "auto" else infer.full_warmup:
        _warm_up(runner, min(tokens, longest))
    overlap = ops.device.is_async if infer.schedule_overlap == "auto" else infer.schedule_overlap
    runner = in_background(runner) if overlap and not ops.device.is_async else runner
    profiler.start(ops)
    scheduler = PoolingScheduler(tokens, infer.slots)
    executor = Executor(ControlPlane(Ranks()), runner)
    return Engine(scheduler, executor, profiler, queue_depth=2 if overlap else 1), Ready(
        max_seq_len=longest,
        context_reason=reason,
        vocab_size=model.vocab_size,
        device=infer.device,
        isa=ops.isa,
        attention=ops.attention,
        slots=infer.slots,
        task=pooler.pipeline.task,
        dimensions=pooler.width if pooler.pipeline.task == "embed" else 0,
    )


def _cache_dtype(ops: Ops, plan: MemoryPlan) -> torch.dtype:
    """One layer's keys and values are small, so they are rounded only where that is faster."""
    rounds = isinstance(ops.device, Gpu) or ops.build in _BFLOAT16_BUILDS
    return plan.cache_dtype if rounds else torch.float32


def _warm_up(runner: StepRunner, longest: int) -> None:
    """A GPU picks and compiles its kernels by the size of a step."""
    scheduler = PoolingScheduler(longest, 1)
    for power in range(longest.bit_length()):
        prompt = [0] * (longest >> power)
        scheduler.add(Request(id=power, prompt=prompt, max_tokens=0, pooling=Pooling()), 0.0)
    while steps := scheduler.schedule(0.0):
        runner(steps[0]).result()


def _context_reason(infer: InferConfig, model: Decoder, plan: MemoryPlan) -> str:
    longest = plan.layout.max_seq_len
    if longest < longest_text(infer, model):
        return "as many as there is memory for"
    if longest == model.context:
        return "the model's own context, which infer.max_seq_len can't exceed"
    if longest == infer.max_seq_len:
        return f"set by infer.max_seq_len, of the model's {model.context}"
    return f"the checkpoint's own limit, which infer.max_seq_len can raise to {model.context}"
