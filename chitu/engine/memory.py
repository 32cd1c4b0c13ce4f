"""Divides a rank's memory among weights, KV cache and working space, before anything is loaded.

Start-up uses this to size the cache and to refuse a model that does not fit. `chitu plan` uses the
same arithmetic to compare layouts.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import lcm
from typing import Any

import torch

from chitu.config.layout import Layout
from chitu.config.schema import Config, InferConfig
from chitu.distributed.group import Ranks
from chitu.distributed.transports import SLOTS
from chitu.engine.images import tower_needs
from chitu.engine.lora import adapter_bytes
from chitu.engine.model import UnloadedModel, imagine_model
from chitu.errors import ChituError
from chitu.models.base import Decoder
from chitu.models.builder import BuildContext
from chitu.ops.cpu.drafting import COPY_ENCODING
from chitu.ops.reference import Ops
from chitu.protocol.cache import CacheLayout, PagedState, PageGroup
from chitu.runner.drafters.models import CATCH_UP_ROWS, DRAFT_CONTEXT, MAX_REQUESTS
from chitu.runner.kv_cache import unshared_layout
from chitu.runner.sampler import PROMPT_LOGITS_ROWS
from chitu.scheduler.budget import TokenBudget
from chitu.utils.machine import ResourceLimit, memory_budget
from chitu.utils.progress import gib
from chitu.weights.parameters import MatrixParameter

_RUNTIME_BYTES = 256 << 20  # by which the front end and the interpreter will still grow
_MIN_CONTEXT = 256  # a cache that holds less is of no use

POOLING_PAGE = 16  # tokens of a page, where one layer's keys and values are all that is held
USEFUL_CONTEXT = 8192  # under `auto`, a layout is listed if it holds a request this long
MOST_SPARE_PAGES = 1 << 20  # the scheduler keeps a record of each
_MIN_SKEW_CONTEXT = 10240  # tokens. Below this, a skew cache gives up slots and not context
# Where memory is short, a window's pool has a page for this many of the full layers'. The two then
# take about equal shares, whether it holds snapshots or five layers in six.
_SPACING = 8
_MIN_RESUME_POINTS = 16  # agents take turns even on a single slot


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
    per_token: int  # of the cache, in layers with no window
    per_request: int  # of the cache, in a request's windows and snapshots however long it is
    min_cache: int
    host_weights: int  # of experts that a GPU rank leaves to the CPU
    drafter: int  # a draft model with its cache, or the 4-bit copy. An MTP layer is in `weights`

    @property
    def spare(self) -> int:
        """What is left for the cache."""
        return self.usable - self.weights - self.drafter - self.working

    @property
    def fits(self) -> bool:
        return max(self.cache, self.min_cache) <= self.spare


def plan_memory(
    config: Config,
    unloaded: UnloadedModel,
    memory: ResourceLimit,
    windows: Sequence[int | None] = (),
    working: int | None = None,
) -> MemoryPlan:
    """`windows` are those of every stage. `working` is given once it has been measured."""
    plan, ranks = estimate(config, unloaded, memory.amount, windows, working), unloaded.model.ranks
    if plan.fits:
        return plan
    world = ranks.layout.world
    where = "" if world == 1 else f", on rank {ranks.rank} of {world}"
    drafter = f"{gib(plan.drafter)} for its drafter, " if plan.drafter else ""
    problem = (
        f"{config.models.name} needs {gib(plan.weights)} for its weights, {drafter}"
        f"{gib(max(plan.cache, plan.min_cache))} for the cache and {gib(plan.working)} to work "
        f"in{where}, but only {gib(plan.usable)} is usable "
        f"({memory.reason} × infer.memory_utilization)"
    )
    if plan.min_cache <= plan.spare:
        raise ChituError(f"{problem}. Lower infer.num_blocks or infer.max_total_tokens")
    preset = _largest_preset(config, memory) if world == 1 and not unloaded.model.pooler else None
    advice = f"The largest preset that fits is models={preset}. " if preset else ""
    if config.infer.device == "cuda":
        advice = offloading_advice(unloaded, plan) + advice
    raise ChituError(
        f"{problem}. {advice}`python -m chitu.plan --memory SIZE` lists the layouts that would fit "
        "devices of that size, and debug.miniature=true runs this model at toy size"
    )


def offloading_advice(unloaded: UnloadedModel, plan: MemoryPlan) -> str:
    """Enough layers' experts, left to the CPU, to make room for a useful cache."""
    by_layer: Counter[int] = Counter()
    for matrix, source in unloaded.weights.matrices.items():
        if matrix.expert_layer is not None and not matrix.on_host:
            by_layer[matrix.expert_layer] += source.size
    cache = max(plan.min_cache, plan.per_token * USEFUL_CONTEXT + plan.per_request)
    moved, excess = 0, cache - plan.spare
    for layer, size in sorted(by_layer.items()):
        if (moved := moved + size) >= excess:
            return (
                f"It fits with infer.cpu_experts={layer + 1}, which keeps up to "
                f"{gib(plan.host_weights + moved)} of experts in host memory. "
            )
    return ""


def rank_budget(local_ranks: int) -> ResourceLimit:
    """CPU ranks share their node's memory equally."""
    whole = memory_budget()
    if local_ranks == 1:
        return whole
    reason = f"1/{local_ranks} of {gib(whole.amount)}, {whole.reason}"
    return ResourceLimit(whole.amount // local_ranks, reason)


def imagine_stages(
    config: Config, architecture: dict[str, Any], ranks: range | None = None
) -> Iterator[UnloadedModel]:
    """A model without weights for each pipeline stage that has one of these ranks.

    It is that of the stage's last rank, from which the others hardly differ.
    """
    layout = Layout.of(config.infer)
    for last in range(layout.stage - 1, layout.world, layout.stage):
        if ranks is None or (ranks.start <= last and last - layout.stage < ranks[-1]):
            yield imagine_model(architecture, BuildContext(Ops(), config, Ranks(layout, last)))


def check_fit(
    config: Config, architecture: dict[str, Any], memory: ResourceLimit, ranks: range
) -> None:
    """Checks only the stages of these ranks: another node may have more memory and layers."""
    for stage in imagine_stages(config, architecture, ranks):
        needed = plan_memory(config, stage, memory).host_weights
        if needed and needed > (host := rank_budget(len(ranks))).amount:
            raise ChituError(
                f"infer.cpu_experts={config.infer.cpu_experts} needs {gib(needed)} of host memory, "
                f"but only {gib(host.amount)} is usable ({host.reason})"
            )


def estimate(
    config: Config,
    unloaded: UnloadedModel,
    memory: int,
    windows: Sequence[int | None] = (),
    working: int | None = None,
) -> MemoryPlan:
    if unloaded.model.pooler:
        return _estimate_pooling(config, unloaded, memory)
    infer, longest = config.infer, config.infer.longest(unloaded.model.context)
    plan = _estimate(config, unloaded, memory, windows, working, longest)
    # With unsplit prompts, working memory grows with the context too, and can leave no cache.
    while infer.max_seq_len == "auto" and not infer.chunk and longest > _MIN_CONTEXT:
        if plan.fits and 2 * plan.layout.max_seq_len > longest:
            break
        plan = _estimate(config, unloaded, memory, windows, working, longest := longest // 2)
    return plan


def longest_text(infer: InferConfig, model: Decoder) -> int:
    """If memory allows. A setting overrides the limit of a sentence-transformers folder."""
    own = model.pooler.pipeline.max_seq_length if model.pooler else None
    return (
        min(own, model.context)
        if own and infer.max_seq_len == "auto"
        else infer.longest(model.context)
    )


def _estimate_pooling(config: Config, unloaded: UnloadedModel, memory: int) -> MemoryPlan:
    """No cache outlasts a layer, so it counts as working memory. A text is never split."""
    infer, model, weights = config.infer, unloaded.model, unloaded.weights.size
    usable, longest = int(memory * infer.memory_utilization), longest_text(infer, model)
    value = unloaded.precision.dtype.itemsize if infer.device == "cuda" else 4
    entries = sum({state.shape: state.elements for state in model.states}.values())
    while True:
        rows = max(min(infer.chunk or longest, infer.slots * longest), longest)
        pages = rows // POOLING_PAGE + infer.slots
        working = (
            _RUNTIME_BYTES
            + value * (rows * model.stack.working_width + pages * POOLING_PAGE * entries)
            + 4 * longest * sum(each.width for each in model.rotaries)
        )
        if weights + working <= usable or infer.max_seq_len != "auto" or longest <= _MIN_CONTEXT:
            break
        longest //= 2
    group = PageGroup(None, pages, -(-longest // POOLING_PAGE))
    layout = CacheLayout(POOLING_PAGE, (group,), longest)
    return MemoryPlan(
        layout=layout,
        cache_dtype=unloaded.precision.dtype,
        max_rows=rows,
        weights=weights,
        cache=0,
        working=working,
        usable=usable,
        per_token=0,
        per_request=0,
        min_cache=0,
        host_weights=unloaded.weights.host_size,
        drafter=0,
    )


def _estimate(
    config: Config,
    unloaded: UnloadedModel,
    memory: int,
    windows: Sequence[int | None],
    working: int | None,
    longest: int,
) -> MemoryPlan:
    infer, model, weights = (
        config.infer,
        unloaded.model,
        unloaded.weights.size + adapter_bytes(config, unloaded),
    )
    dtype = unloaded.precision.dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn

    budget = TokenBudget(infer, longest)
    chunk, sampled = min(budget.max_tokens, infer.slots * longest), 1 + budget.max_drafts
    tower = tower_needs(config, unloaded)
    weights, chunk = weights + tower.weights, chunk + tower.rows
    rows = chunk + infer.slots * sampled
    logits = (
        max(infer.slots * (sampled + 1), 2 * PROMPT_LOGITS_ROWS) * model.vocab_size
        if model.head
        else 0
    )
    width = sum(stack.working_width for stack in model.stacks)
    if model.ranks.layout.stage > 1:  # buffers for collectives
        width, logits = width + SLOTS * infer.dp_size * model.output_width, 2 * logits
    if working is None:
        value = unloaded.precision.dtype.itemsize if infer.device == "cuda" else 4
        working = (
            _RUNTIME_BYTES
            + value * rows * width
            + 4 * (logits + longest * sum(each.width for each in model.rotaries))
        )
    working += tower.working  # a measured step has no images

    usable, drafter = int(memory * infer.memory_utilization), _drafter_bytes(infer, unloaded)
    static = min(usable - working, int(memory * (infer.static_memory_fraction or 1)))
    layout = plan_cache(
        model.states,
        infer,
        windows=windows,
        context=longest,
        max_chunk=max(chunk, sampled) + budget.max_drafts,
        lookahead=model.lookahead,
        snapshots=model.snapshots,
        itemsize=dtype.itemsize,
        memory=static - weights - drafter,
    )
    cache = cache_bytes(model.states, layout, dtype.itemsize)
    per_token, per_request, least = _request_bytes(model, layout, longest, dtype.itemsize)
    sizes = (weights, cache, working, usable, per_token, per_request, least)
    return MemoryPlan(layout, dtype, rows, *sizes, unloaded.weights.host_size, drafter)


def _request_bytes(
    model: Decoder, layout: CacheLayout, longest: int, itemsize: int
) -> tuple[int, int, int]:
    """The cache's bytes for each token, for each request, and for the shortest useful context."""

    def each_token(states: list[PagedState]) -> int:
        return int(sum(state.elements / state.stride for state in states) * itemsize)

    size, shortest = layout.page_size, min(longest, _MIN_CONTEXT)
    windowed = [state for state in model.states if state.window]
    per_token = each_token([state for state in model.states if not state.window])
    per_request = sum(
        -(-min(state.window + size, longest) // size) * state.page_bytes(size, itemsize)
        for state in model.states
        if state.window
    )
    if model.snapshots:
        return (
            per_token,
            per_request,
            per_token * shortest + cache_bytes(windowed, layout, itemsize),
        )
    return per_token, per_request, each_token(model.states) * shortest


def copied_matrices(unloaded: UnloadedModel) -> list[MatrixParameter]:
    """Those of which infer.drafter=self makes a 4-bit copy. It shares the others."""
    model = unloaded.model
    head = model.head.table if model.head else None
    return [
        matrix
        for matrix, source in unloaded.weights.matrices.items()
        if (matrix.role == "projection" or (matrix is head and matrix.role == "table"))
        and source.size > COPY_ENCODING.size(*matrix.shape)
    ]


def draft_cache_layout(draft: Decoder) -> CacheLayout:
    longest, size = min(DRAFT_CONTEXT, draft.context), InferConfig().page_tokens(draft.snapshots)
    return unshared_layout(draft.states, MAX_REQUESTS, longest, size)


def _drafter_bytes(infer: InferConfig, unloaded: UnloadedModel) -> int:
    if infer.drafter == "self" and infer.max_drafts:
        return sum(COPY_ENCODING.size(*matrix.shape) for matrix in copied_matrices(unloaded))
    if not (draft := unloaded.draft):
        return 0
    model, itemsize = draft.model, draft.precision.dtype.itemsize
    working = CATCH_UP_ROWS * model.stack.working_width + 3 * MAX_REQUESTS * model.vocab_size
    cache = cache_bytes(model.states, draft_cache_layout(model), itemsize)
    return draft.weights.size + cache + 4 * working


@dataclass(frozen=True)
class _Demand:
    """How many pages of each group requests can hold, and so how to lay out a cache."""

    config: InferConfig
    windows: tuple[int | None, ...]  # one for each group
    page_size: int
    longest: int  # tokens of a request
    wanted: int  # the same before any cut. Memory is divided by this, so that a cut only frees some
    max_chunk: int
    lookahead: int
    snapshots: bool

    def pages_of(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def layout(self, pages: int, *, fitted: bool = False, trim: bool = False) -> CacheLayout:
        """`pages` are those of a group with no window, and no group shrinks as they grow.

        If they are `fitted` to memory, windows get fewer. With `trim`, no group has more than the
        slots have use for.
        """
        most = self.config.slots * self.pages_of(self.longest) if trim else pages
        full = min(pages, most)
        groups = tuple(
            self._windowed(window, pages, full, fitted, trim)
            if window
            else PageGroup(None, full, min(self.pages_of(self.longest), full))
            for window in self.windows
        )
        too_small = any(pages < self._held(window, self.max_chunk) for window in self.windows)
        longest = min(self.longest, pages * self.page_size) if too_small else self.longest
        return CacheLayout(self.page_size, groups, longest, self.lookahead)

    def _held(self, window: int | None, step: int) -> int:
        """The most pages that one request holds, in steps of this many tokens."""
        whole = self.pages_of(self.longest)
        if window is None:
            return whole
        return min(whole, self.pages_of(window + step) + 1)  # its ends may split pages

    def _windowed(self, window: int, pages: int, full: int, fitted: bool, trim: bool) -> PageGroup:
        config, slots = self.config, self.config.slots
        prefill = self._held(window, self.max_chunk)
        decoding = min(prefill, self._held(window, 2 * config.rewind))
        # Requests share a step's prompt budget, but several steps may be pending.
        running = min(slots * prefill, slots * decoding + (config.pp_size + 1) * prefill)
        if config.cache_type == "skew":
            running = slots * prefill
        points = max(2 * slots, _MIN_RESUME_POINTS) if config.prefix_cache else 0
        useful = max(running, points * decoding + prefill)

        if config.window_cache_ratio != 1:
            count, useful = int(pages * config.window_cache_ratio), max(useful, slots * prefill)
        elif not fitted:
            count = min(pages, useful) if self.snapshots else pages
        elif self.snapshots:
            count = min(pages // _SPACING, useful)
        else:
            # The longest request comes first, then a window for each slot, then resume points.
            whole = self.pages_of(self.wanted)
            beyond = min(pages - whole + whole // _SPACING, running)
            count = max(pages // _SPACING, beyond, pages * 2 * decoding // whole)
        count = min(max(count, prefill), full, useful if trim else full)
        held = min(prefill, count)
        return PageGroup(window, count, held, max(held - decoding, 0), reuses_passed=trim)


def plan_cache(
    states: list[PagedState],
    config: InferConfig,
    *,
    windows: Sequence[int | None] = (),
    context: int,
    max_chunk: int,
    lookahead: int = 0,
    snapshots: bool = False,
    itemsize: int,
    memory: int,
) -> CacheLayout:
    """The size that the config gives, or else the most that is of use and fits in `memory` bytes.

    The result may be too large for `memory`, but only if the config says so or one page is.
    It has a group for each of `windows`, even if only other stages have states for it.
    With `snapshots`, a window's pages are large, so even a size in the config gives few of them.
    """
    size = config.page_tokens(snapshots)
    if size % (stride := lcm(*(state.stride for state in states))):
        raise ChituError(f"this model needs an infer.page_size that {stride} divides, not {size}")
    # The group with no window comes first. A pipeline stage may have no state at all.
    every_window = dict.fromkeys([*windows, *(state.window for state in states)] or [None])
    groups = tuple(sorted(every_window, key=bool))
    longest = config.longest(context)
    demand = _Demand(config, groups, size, longest, longest, max_chunk, lookahead, snapshots)
    if config.max_total_tokens:
        return demand.layout(demand.pages_of(config.max_total_tokens))
    if config.num_blocks > 0:
        return demand.layout(config.num_blocks)

    # A GPU's memory is for nothing else, so there the prefix cache gets all that is spare.
    paged = config.cache_type == "paged"
    trim = not (config.device == "cuda" and config.prefix_cache and paged)
    useful = config.slots * demand.pages_of(longest)
    spacing = _SPACING if config.window_cache_ratio == 1 else 1
    most = useful * spacing if trim else max(useful, MOST_SPARE_PAGES)
    layout = partial(demand.layout, fitted=True, trim=trim)
    affordable = bisect_right(
        range(1, most + 1), memory, key=lambda pages: cache_bytes(states, layout(pages), itemsize)
    )
    pages = max(affordable, 1)
    if not paged and config.max_seq_len == "auto":  # or one request's run could take the whole pool
        share = max(pages * size // config.slots, _MIN_SKEW_CONTEXT)
        return replace(demand, longest=min(longest, share)).layout(pages, fitted=True, trim=trim)
    return layout(pages)


def cache_bytes(states: list[PagedState], layout: CacheLayout, itemsize: int) -> int:
    pages = {group.window: group.pages for group in layout.groups}
    return sum(pages[s.window] * s.page_bytes(layout.page_size, itemsize) for s in states)


def _largest_preset(config: Config, memory: ResourceLimit) -> str | None:
    from chitu.config.sources import presets  # imports Hydra, which the engine otherwise skips

    def bulk(architecture: dict[str, int]) -> int:
        return architecture["hidden_size"] * architecture["num_hidden_layers"]

    sizes = {}
    known = [each for each in presets().values() if each.architecture and each.task == "auto"]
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
