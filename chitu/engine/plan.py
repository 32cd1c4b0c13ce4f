"""What `chitu plan` reports: each rank's memory, and the layouts that would fit."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any

from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table

from chitu.checkpoint import architecture_at_hand, architecture_to_plan
from chitu.checkpoint.pooling import pipeline_of
from chitu.config.layout import Layout, with_layout
from chitu.config.schema import Config
from chitu.engine.drafting import DrafterChoice, choose_drafter
from chitu.engine.memory import (
    USEFUL_CONTEXT,
    estimate,
    imagine_stages,
    longest_text,
    offloading_advice,
)
from chitu.engine.model import UnloadedModel
from chitu.engine.pooling import without_generation
from chitu.errors import ChituError
from chitu.protocol.cache import CacheLayout
from chitu.utils.progress import gib

log = logging.getLogger(__name__)

_DEVICES_PER_NODE = 8  # devices; a tensor-parallel group seldom spans more


class RankEstimate(Struct):
    rank: int
    layers: int
    weight_bytes: int
    working_bytes: int
    cache_bytes: int  # what is left, or what the settings fix
    kv_bytes_per_token: int
    fits: bool  # as the server judges it: the cache may still limit a request's length
    largest_batch: int | None  # requests of the greatest length. None: the rank has no cache
    max_seq_len: int  # that the server would allow
    host_weight_bytes: int  # of experts that infer.cpu_experts leaves to the CPU
    drafter_bytes: int  # a draft model with its cache, or the 4-bit copy


class LayoutOption(Struct):
    devices: int
    layout: Layout
    largest_batch: int  # over all data-parallel ranks
    max_seq_len: int


class MemoryEstimate(Struct):
    model: str
    parameters: int
    kv_bytes_per_token: int  # in layers with no window
    kv_bytes_per_request: int  # in the others: their windows, and snapshots of recurrent state
    max_seq_len: int
    device_bytes: int
    layout: Layout
    largest_batch: int
    ranks: list[RankEstimate]
    layouts: list[LayoutOption]  # with no drafter unless one is named: `auto` gives way
    drafter: str | None
    advice: str = ""  # for a single GPU that is too small


def estimate_memory(config: Config, memory: int) -> MemoryEstimate:
    architecture = architecture_to_plan(config)
    if pipeline_of(config, architecture, imagined=True):
        return _estimate_pooling(without_generation(config), architecture, memory)
    layout = Layout.of(config.infer)
    choice = _choose(config, architecture, memory)
    ranks = _estimate_ranks(choice, memory)
    if config.infer.drafter == "auto" and config.infer.mtp_size == "auto":
        config = replace(config, infer=replace(config.infer, mtp_size=1))
    alone = with_layout(config, Layout())
    [whole] = imagine_stages(alone, architecture)
    if config.infer.cpu_experts and not (whole.model.has_experts and config.infer.has_gpu_ops):
        log.warning("infer.cpu_experts has no effect without a GPU and a model that has experts")
    plan = estimate(alone, whole, memory)
    too_small = config.infer.device == "cuda" and layout.world == 1 and not plan.fits
    return MemoryEstimate(
        model=config.models.name,
        parameters=_parameters(whole),
        kv_bytes_per_token=plan.per_token,
        kv_bytes_per_request=plan.per_request,
        max_seq_len=config.infer.longest(whole.model.context),
        device_bytes=memory,
        layout=layout,
        largest_batch=_largest_batch(layout, ranks),
        ranks=ranks,
        layouts=_layout_options(config, architecture, memory, whole.weights.size),
        drafter=choice.name,
        advice=offloading_advice(whole, plan).strip() if too_small else "",
    )


def _estimate_pooling(config: Config, architecture: dict[str, Any], memory: int) -> MemoryEstimate:
    """Such a model runs on one device, and keeps no cache."""
    [whole] = imagine_stages(config, architecture)
    plan, longest = estimate(config, whole, memory), longest_text(config.infer, whole.model)
    allowed = plan.layout.max_seq_len if plan.fits else 0
    batch = plan.max_rows // longest if allowed == longest else 0
    sizes = (len(whole.model.stack.layers), plan.weights, plan.working, 0, 0)
    return MemoryEstimate(
        model=config.models.name,
        parameters=_parameters(whole),
        kv_bytes_per_token=0,
        kv_bytes_per_request=0,
        max_seq_len=longest,
        device_bytes=memory,
        layout=Layout(),
        largest_batch=batch,
        ranks=[RankEstimate(0, *sizes, plan.fits, batch, allowed, plan.host_weights, 0)],
        layouts=[LayoutOption(1, Layout(), batch, allowed)] if plan.fits else [],
        drafter=None,
    )


def _parameters(whole: UnloadedModel) -> int:
    declared = whole.model.parameters
    tensors = {each.name: each.shape for matrix in declared.matrices for each in matrix.shards}
    vectors = [vector.shape for vector in declared.vectors if not vector.aliases]
    return sum(map(prod, [*tensors.values(), *vectors]))


def show(result: MemoryEstimate) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    windows = f"Windows and snapshots add {result.kv_bytes_per_request:,} bytes a request.\n"
    console.print(
        f"{result.model}: {result.parameters / 1e9:,.2f} billion parameters, and "
        f"{result.kv_bytes_per_token:,} cache bytes a token.\n"
        f"{windows if result.kv_bytes_per_request else ''}"
        f"A device has {gib(result.device_bytes)}. A batch counts requests of "
        f"{result.max_seq_len:,} tokens (infer.max_seq_len).\n"
        f"The drafter is {result.drafter or 'off'}.\n"
    )
    console.print(f"{result.layout}: {_verdict(result)}")
    uses_host = any(rank.host_weight_bytes for rank in result.ranks)
    drafts = any(rank.drafter_bytes for rank in result.ranks)
    columns = ["weights", *["drafter"] * drafts, "working", "cache", *["host memory"] * uses_host]
    table = _table("ranks", "layers", *columns, "largest batch")
    for first in result.ranks[:: result.layout.stage]:
        last = first.rank + result.layout.stage - 1
        static = [first.weight_bytes, *[first.drafter_bytes] * drafts]
        rest = [first.working_bytes, first.cache_bytes, *[first.host_weight_bytes] * uses_host]
        sizes = map(gib, static + rest)
        name = f"{first.rank} to {last}, each" if last > first.rank else str(last)
        batch = "any" if first.largest_batch is None else f"{first.largest_batch:,}"
        table.add_row(name, str(first.layers), *sizes, batch)
    console.print(table)
    if result.advice:
        console.print(f"{result.advice}\n")
    table = _table("devices", "largest batch", "longest request", "settings")
    for option in result.layouts:
        figures = (f"{each:,}" for each in (option.largest_batch, option.max_seq_len))
        table.add_row(str(option.devices), *figures, str(option.layout))
    console.print("The smallest layouts that fit:" if result.layouts else "No layout fits.")
    if result.layouts:
        console.print(table)


def _verdict(result: MemoryEstimate) -> str:
    if result.largest_batch:
        return f"a batch of {result.largest_batch:,}"
    longest = _longest(result.ranks)
    return f"fits only shorter requests, of up to {longest:,} tokens" if longest else "does not fit"


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE)


def _choose(config: Config, architecture: dict[str, Any], memory: int) -> DrafterChoice:
    def imagine_draft(draft: Config) -> UnloadedModel:
        return next(imagine_stages(draft, architecture_at_hand(draft)))

    return choose_drafter(
        config, memory, lambda choice: list(imagine_stages(choice, architecture)), imagine_draft
    )


def _estimate_ranks(choice: DrafterChoice, memory: int) -> list[RankEstimate]:
    return [rank for s in choice.stages for rank in _estimate_stage(choice.config, s, memory)]


def _estimate_stage(config: Config, stage: UnloadedModel, memory: int) -> list[RankEstimate]:
    infer, plan = config.infer, estimate(config, stage, memory)
    free = max(plan.spare, 0)
    cache = plan.cache if infer.num_blocks > 0 or infer.max_total_tokens else free
    needs = replace(infer, num_blocks=-1, max_total_tokens=None, prefix_cache=False)
    per_request = estimate(replace(config, infer=needs), stage, 1 << 62).cache // infer.slots
    batch = cache // per_request if per_request else None
    if plan.per_token and plan.per_request:  # the pools are divided for shorter requests too
        at_once = _longest_at_once(plan.layout, infer.longest(stage.model.context))
        batch = at_once if at_once < infer.slots else batch
    layers, batch = len(stage.model.stack.layers), batch if plan.fits else 0
    sizes, ranks = (plan.weights, plan.working, cache, plan.per_token), stage.model.ranks
    members = ranks.layout.members("stage", ranks.rank)
    longest = plan.layout.max_seq_len if plan.fits else 0
    rest = (plan.fits, batch, longest, plan.host_weights)
    return [RankEstimate(rank, layers, *sizes, *rest, plan.drafter) for rank in members]


def _longest_at_once(layout: CacheLayout, longest: int) -> int:
    """How many requests of this length the pools hold, one of them in its prompt."""
    full, *windowed = layout.groups
    return min(
        full.pages // -(-longest // layout.page_size),
        *((g.pages - g.prefill_extra) // (g.max_per_request - g.prefill_extra) for g in windowed),
    )


def _largest_batch(layout: Layout, ranks: list[RankEstimate]) -> int:
    return layout.dp * min(r.largest_batch for r in ranks if r.largest_batch is not None)


def _longest(ranks: list[RankEstimate]) -> int:
    return min(rank.max_seq_len for rank in ranks)


def _layout_options(
    config: Config, architecture: dict[str, Any], memory: int, size: int
) -> list[LayoutOption]:
    """The usual shapes that fit, on the two least powers of two that have any."""
    options: list[LayoutOption] = []
    for devices in (1 << power for power in range(11)):
        if len({option.devices for option in options}) == 2:
            break
        for layout in _usual_layouts(devices) if devices * memory > size else ():
            with suppress(ChituError):  # it doesn't divide
                choice = _choose(with_layout(config, layout), architecture, memory)
                ranks = _estimate_ranks(choice, memory)
                batch, longest = _largest_batch(layout, ranks), _longest(ranks)
                if batch or (config.infer.max_seq_len == "auto" and longest >= USEFUL_CONTEXT):
                    options.append(LayoutOption(devices, layout, batch, longest))
    return options


def _usual_layouts(devices: int) -> Iterator[Layout]:
    tp = min(devices, _DEVICES_PER_NODE)
    yield Layout(tp=tp, pp=devices // tp)
    if devices > 1:
        yield Layout(dp=devices, ep=devices)
        yield (
            Layout(pp=devices)
            if devices <= _DEVICES_PER_NODE
            else Layout(tp, devices // tp, ep=devices)
        )
