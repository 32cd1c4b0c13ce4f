"""Shares out memory before anything is loaded, and refuses a model that does not fit."""

from dataclasses import dataclass, replace

import torch

from chitu.cache.sizing import cache_bytes, plan_cache
from chitu.config.schema import Config
from chitu.engine.model import UnloadedModel, imagine_model
from chitu.errors import ChituError
from chitu.machine import Budget as MemoryBudget
from chitu.ops.interface import Ops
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
    least_cache: int

    @property
    def fits(self) -> bool:
        return self.weights + self.working + max(self.cache, self.least_cache) <= self.usable


def plan_memory(config: Config, unloaded: UnloadedModel, memory: MemoryBudget) -> MemoryPlan:
    plan = _plan(config, unloaded, memory)
    if plan.fits:
        return plan
    problem = (
        f"{config.models.name} needs {gib(plan.weights)} for its weights, "
        f"{gib(max(plan.cache, plan.least_cache))} for the cache and {gib(plan.working)} to work "
        f"in, but only {gib(plan.usable)} is usable ({memory.reason} × infer.memory_utilization)"
    )
    if plan.weights + plan.working + plan.least_cache <= plan.usable:
        raise ChituError(f"{problem}. Lower infer.num_blocks or infer.max_total_tokens")
    raise ChituError(f"{problem}. {_suggest(config, unloaded.model.ops, memory)}")


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _plan(config: Config, unloaded: UnloadedModel, memory: MemoryBudget) -> MemoryPlan:
    infer, model, weights = config.infer, unloaded.model, unloaded.weights.size
    dtype = unloaded.precision.dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn

    longest = min(infer.max_seq_len, model.context)
    budget = Budget(infer, longest)
    chunk, sampled = min(budget.most, infer.max_reqs * longest), 1 + budget.most_drafts
    rows = chunk + infer.max_reqs * sampled
    logits = max(infer.max_reqs * (sampled + 1), 2 * SLICE) * model.vocab_size
    width = sum(stack.working_width for stack in model.stacks)
    working = RUNTIME + 4 * (rows * width + logits + longest * model.rotary.width)

    usable = int(memory.amount * infer.memory_utilization)
    layout = plan_cache(
        model.states,
        infer,
        context=model.context,
        max_chunk=max(chunk, sampled),
        lookahead=1 if model.predictor else 0,
        itemsize=dtype.itemsize,
        memory=usable - weights - working,
    )
    cache = cache_bytes(model.states, layout, dtype.itemsize)
    per_token = sum(state.elements for state in model.states) * dtype.itemsize
    least = per_token * min(longest, SHORTEST_CONTEXT)
    return MemoryPlan(layout, dtype, rows, weights, cache, working, usable, least)


def _suggest(config: Config, ops: Ops, memory: MemoryBudget) -> str:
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
        if (plan := _plan(other, imagine_model(other, preset.architecture, ops), memory)).fits:
            sizes[preset.name] = plan.weights
    rehearse = "debug.miniature=true runs this one at toy size"
    if sizes:
        largest = max(sizes, key=sizes.__getitem__)
        return f"The largest preset that fits is models={largest}, and {rehearse}"
    return f"No preset fits: free some memory, or lower infer.max_reqs. {rehearse}"
