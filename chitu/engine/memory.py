"""Shares out memory before anything is loaded, and refuses a model that does not fit."""

from dataclasses import dataclass
from typing import Any

import torch

from chitu.cache.sizing import cache_bytes, plan_cache
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.machine import Budget as MemoryBudget
from chitu.models.decoder import Decoder
from chitu.models.families import build_model
from chitu.ops.interface import Ops
from chitu.protocol.state import CacheLayout
from chitu.runner.logprobs import SLICE
from chitu.scheduler.budget import Budget

RUNTIME = 256 << 20  # what the front and the interpreter will yet grow by
SHORTEST_CONTEXT = 256  # a cache that holds less is of no use


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes."""

    model: Decoder
    layout: CacheLayout
    max_rows: int  # of a step
    weights: int
    cache: int
    working: int
    usable: int
    least_cache: int

    @property
    def fits(self) -> bool:
        return self.weights + self.working + max(self.cache, self.least_cache) <= self.usable


def plan_memory(
    config: Config, architecture: dict[str, Any], ops: Ops, memory: MemoryBudget
) -> MemoryPlan:
    plan = _plan(config, architecture, config.models.type, ops, memory)
    if plan.fits:
        return plan
    problem = (
        f"{config.models.name} needs {gib(plan.weights)} for its weights, "
        f"{gib(max(plan.cache, plan.least_cache))} for the cache and {gib(plan.working)} to work "
        f"in, but only {gib(plan.usable)} is usable ({memory.reason} × infer.memory_utilization)"
    )
    if plan.weights + plan.working + plan.least_cache <= plan.usable:
        raise ChituError(f"{problem}. Lower infer.num_blocks or infer.max_total_tokens")
    raise ChituError(f"{problem}. {_suggest(config, ops, memory)}")


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _plan(
    config: Config, architecture: dict[str, Any], family: str | None, ops: Ops, memory: MemoryBudget
) -> MemoryPlan:
    infer = config.infer
    model = build_model(architecture, ops, family)
    dtype = getattr(torch, config.precision)
    stored = getattr(
        torch, str(architecture.get("dtype") or architecture.get("torch_dtype")), dtype
    )
    weights = model.parameters.size(stored if config.keep_dtype_in_checkpoint else dtype)

    longest = min(infer.max_seq_len, model.context)
    budget = Budget(infer, longest)
    chunk, sampled = min(budget.most, infer.max_reqs * longest), 1 + budget.most_drafts
    rows = chunk + infer.max_reqs * sampled
    logits = max(infer.max_reqs * (sampled + 1), 2 * SLICE) * model.vocab_size
    working = RUNTIME + 4 * (rows * model.activation_width + logits + longest * model.rotary.width)

    usable = int(memory.amount * infer.memory_utilization)
    layout = plan_cache(
        model.states,
        infer,
        context=model.context,
        max_chunk=max(chunk, sampled),
        itemsize=dtype.itemsize,
        memory=usable - weights - working,
    )
    cache = cache_bytes(model.states, layout, dtype.itemsize)
    per_token = sum(state.elements for state in model.states) * dtype.itemsize
    least = per_token * min(longest, SHORTEST_CONTEXT)
    return MemoryPlan(model, layout, rows, weights, cache, working, usable, least)


def _suggest(config: Config, ops: Ops, memory: MemoryBudget) -> str:
    from chitu.config.presets import presets  # imports Hydra, which the engine otherwise skips

    plans = {
        name: _plan(config, preset.architecture, preset.type, ops, memory)
        for name, preset in presets().items()
        if preset.architecture
    }
    if fitting := [name for name, plan in plans.items() if plan.fits]:
        return (
            f"The largest preset that fits is models={max(fitting, key=lambda n: plans[n].weights)}"
        )
    return "No preset fits: free some memory, or lower infer.max_reqs and infer.prefill_chunk_size"
