"""Shares out a rank's memory before anything is loaded, and refuses a model that does not fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from chitu.cache.sizing import cache_bytes, plan_cache
from chitu.config.layout import Layout
from chitu.config.schema import Config
from chitu.distributed.ranks import Ranks
from chitu.distributed.shared import SLOTS
from chitu.engine.model import UnloadedModel, imagine_model
from chitu.errors import ChituError
from chitu.machine import Budget as MemoryBudget
from chitu.machine import memory_budget
from chitu.models.builder import Target
from chitu.ops.reference import ReferenceOps
from chitu.protocol.state import CacheLayout
from chitu.runner.logprobs import SLICE
from chitu.scheduler.budget import Budget

RUNTIME = 256 << 20  # what the front and the interpreter will yet grow by
SHORTEST_CONTEXT = 256  # a cache that holds less is of no use


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes."""

    layout: CacheLayout
    cache_dtype: torch.dtype
    max_rows: int  # of a step
    weights: int
    cache: int
    working: int
    usable: int
    per_token: int  # of the cache
    least_cache: int

    @property
    def fits(self) -> bool:
        return self.weights + self.working + max(self.cache, self.least_cache) <= self.usable


def rank_budget(local_ranks: int) -> MemoryBudget:
    """CPU ranks share their node's memory equally."""
    whole = memory_budget()
    if local_ranks == 1:
        return whole
    reason = f"1/{local_ranks} of {gib(whole.amount)}, {whole.reason}"
    return MemoryBudget(whole.amount // local_ranks, reason)


def imagine_stages(
    config: Config, architecture: dict[str, Any], ranks: range | None = None
) -> Iterator[UnloadedModel]:
    """The last rank of each stage that has some of these. Its others hardly differ."""
    layout = Layout.of(config.infer)
    for last in range(layout.stage - 1, layout.world, layout.stage):
        if ranks is None or (ranks.start <= last and last - layout.stage < ranks[-1]):
            yield imagine_model(architecture, Target(ReferenceOps(), config, Ranks(layout, last)))


def check_fit(
    config: Config, architecture: dict[str, Any], memory: MemoryBudget, ranks: range
) -> None:
    """The stages of these ranks. Another node may have more memory, and more layers."""
    for stage in imagine_stages(config, architecture, ranks):
        plan_memory(config, stage, memory)


def plan_memory(
    config: Config,
    unloaded: UnloadedModel,
    memory: MemoryBudget,
    windows: Sequence[int | None] = (),
    working: int | None = None,
) -> MemoryPlan:
    """`windows` are those of every stage. `working` is given once it has been measured."""
    plan, ranks = estimate(config, unloaded, memory.amount, windows, working), unloaded.model.ranks
    if plan.fits:
        return plan
    world = ranks.layout.world
    where = "" if world == 1 else f", on rank {ranks.rank} of {world}"
    problem = (
        f"{config.models.name} needs {gib(plan.weights)} for its weights, "
        f"{gib(max(plan.cache, plan.least_cache))} for the cache and {gib(plan.working)} to work "
        f"in{where}, but only {gib(plan.usable)} is usable "
        f"({memory.reason} × infer.memory_utilization)"
    )
    if plan.weights + plan.working + plan.least_cache <= plan.usable:
        raise ChituError(f"{problem}. Lower infer.num_blocks or infer.max_total_tokens")
    preset = _largest_preset(config, memory) if world == 1 else None
    advice = f"The largest preset that fits is models={preset}. " if preset else ""
    raise ChituError(
        f"{problem}. {advice}`python -m chitu.plan --memory SIZE` lists the layouts that would fit "
        "devices of that size, and debug.miniature=true runs this model at toy size"
    )


def estimate(
    config: Config,
    unloaded: UnloadedModel,
    memory: int,
    windows: Sequence[int | None] = (),
    working: int | None = None,
) -> MemoryPlan:
    infer, longest = config.infer, config.infer.longest(unloaded.model.context)
    plan = _estimate(config, unloaded, memory, windows, working, longest)
    # With unsplit prompts, working memory grows with the context too, and can leave no cache.
    while infer.max_seq_len == "auto" and not infer.chunk and longest > SHORTEST_CONTEXT:
        if plan.fits and 2 * plan.layout.max_seq_len > longest:
            break
        plan = _estimate(config, unloaded, memory, windows, working, longest := longest // 2)
    return plan


def _estimate(
    config: Config,
    unloaded: UnloadedModel,
    memory: int,
    windows: Sequence[int | None],
    working: int | None,
    longest: int,
) -> MemoryPlan:
    infer, model, weights = config.infer, unloaded.model, unloaded.weights.size
    dtype = unloaded.precision.dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn

    budget = Budget(infer, longest)
    chunk, sampled = min(budget.most, infer.seats * longest), 1 + budget.most_drafts
    rows = chunk + infer.seats * sampled
    logits = max(infer.seats * (sampled + 1), 2 * SLICE) * model.vocab_size if model.head else 0
    width = sum(stack.working_width for stack in model.stacks)
    if model.ranks.layout.stage > 1:  # what is on its way to other ranks
        width, logits = width + SLOTS * infer.dp_size * model.output_width, 2 * logits
    if working is None:
        value = unloaded.precision.dtype.itemsize if infer.device == "cuda" else 4
        working = (
            RUNTIME
            + value * rows * width
            + 4 * (logits + longest * sum(each.width for each in model.rotaries))
        )

    usable = int(memory * infer.memory_utilization)
    layout = plan_cache(
        model.states,
        infer,
        windows=windows,
        context=longest,
        max_chunk=max(chunk, sampled) + budget.most_drafts,
        lookahead=model.lookahead,
        snapshots=model.snapshots,
        itemsize=dtype.itemsize,
        memory=min(usable - working, int(memory * (infer.static_memory_fraction or 1))) - weights,
    )
    cache = cache_bytes(model.states, layout, dtype.itemsize)
    growing = [state for state in model.states if not (state.window and model.snapshots)]
    per_token = int(sum(state.elements / state.stride for state in growing) * dtype.itemsize)
    fixed = cache_bytes([s for s in model.states if s not in growing], layout, dtype.itemsize)
    least = per_token * min(longest, SHORTEST_CONTEXT) + fixed
    return MemoryPlan(layout, dtype, rows, weights, cache, working, usable, per_token, least)


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _largest_preset(config: Config, memory: MemoryBudget) -> str | None:
    from chitu.config.presets import presets  # imports Hydra, which the engine otherwise skips

    def bulk(architecture: dict[str, int]) -> int:
        return architecture["hidden_size"] * architecture["num_hidden_layers"]

    sizes = {}
    known = [preset for preset in presets().values() if preset.architecture]
    for preset in sorted(known, key=lambda preset: bulk(preset.architecture)):
        # Planning the largest takes a second each, so stop at the first that is plainly too large.
        if 8 * bulk(preset.architecture) * preset.architecture["hidden_size"] > memory.amount:
            break
        if config.quant and "quantization_config" in preset.architecture:
            continue
        other = replace(config, models=preset)
        [model] = imagine_stages(other, preset.architecture)
        if (plan := estimate(other, model, memory.amount)).fits:
            sizes[preset.name] = plan.weights
    return max(sizes, key=sizes.__getitem__, default=None)
