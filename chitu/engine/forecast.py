"""What each rank would hold, and which layouts would fit, from the model's own declarations."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from msgspec import Struct
from rich import box
from rich.console import Console
from rich.table import Table

from chitu.config.architecture import architecture_at_hand
from chitu.config.checkpoint import read_architecture
from chitu.config.layout import Layout
from chitu.config.schema import Config
from chitu.engine.memory import estimate, gib, imagine_stages
from chitu.engine.model import UnloadedModel
from chitu.errors import ChituError

NODE = 8  # devices; a tensor-parallel group seldom spans more
USEFUL_CONTEXT = 8192  # under `auto`, a layout is listed if it holds a request this long


class RankForecast(Struct):
    rank: int
    layers: int
    weight_bytes: int
    working_bytes: int
    cache_bytes: int  # what is left, or what the settings fix
    kv_bytes_per_token: int
    fits: bool  # as the server judges it: the cache may still limit a request's length
    largest_batch: int  # requests of the greatest length
    max_seq_len: int  # that the server would allow


class Option(Struct):
    devices: int
    layout: Layout
    largest_batch: int  # over all data-parallel ranks
    max_seq_len: int


class Forecast(Struct):
    model: str
    parameters: int
    kv_bytes_per_token: int
    max_seq_len: int
    device_bytes: int
    layout: Layout
    largest_batch: int
    ranks: list[RankForecast]
    layouts: list[Option]


def forecast(config: Config, memory: int) -> Forecast:
    file = Path(config.models.location).expanduser()
    architecture = read_architecture(file) if file.is_file() else architecture_at_hand(config)
    layout = Layout.of(config.infer)
    ranks = _ranks(config, architecture, memory)
    alone = _with_layout(config, Layout())
    [whole] = imagine_stages(alone, architecture)
    declared = whole.model.parameters
    tensors = {cut.name: cut.shape for matrix in declared.matrices for cut in matrix.cuts}
    return Forecast(
        model=config.models.name,
        parameters=sum(map(prod, tensors.values())) + sum(prod(v.shape) for v in declared.vectors),
        kv_bytes_per_token=estimate(alone, whole, memory).per_token,
        max_seq_len=config.infer.longest(whole.model.context),
        device_bytes=memory,
        layout=layout,
        largest_batch=_largest_batch(layout, ranks),
        ranks=ranks,
        layouts=_options(config, architecture, memory, whole.weights.size),
    )


def show(result: Forecast) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(
        f"{result.model}: {result.parameters / 1e9:,.2f} billion parameters, and "
        f"{result.kv_bytes_per_token:,} cache bytes a token.\n"
        f"A device has {gib(result.device_bytes)}. A batch counts requests of "
        f"{result.max_seq_len:,} tokens (infer.max_seq_len).\n"
    )
    console.print(f"{result.layout}: {_verdict(result)}")
    table = _table("ranks", "layers", "weights", "working", "cache", "largest batch")
    for first in result.ranks[:: result.layout.stage]:
        last = first.rank + result.layout.stage - 1
        sizes = map(gib, (first.weight_bytes, first.working_bytes, first.cache_bytes))
        name = f"{first.rank} to {last}, each" if last > first.rank else str(last)
        table.add_row(name, str(first.layers), *sizes, f"{first.largest_batch:,}")
    console.print(table)
    table = _table("devices", "largest batch", "longest request", "settings")
    for option in result.layouts:
        figures = (f"{each:,}" for each in (option.largest_batch, option.max_seq_len))
        table.add_row(str(option.devices), *figures, str(option.layout))
    console.print("The smallest layouts that fit:" if result.layouts else "No layout fits.")
    if result.layouts:
        console.print(table)


def _verdict(result: Forecast) -> str:
    if result.largest_batch:
        return f"a batch of {result.largest_batch:,}"
    longest = _longest(result.ranks)
    return f"fits only shorter requests, of up to {longest:,} tokens" if longest else "does not fit"


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE)


def _ranks(config: Config, architecture: dict[str, Any], memory: int) -> list[RankForecast]:
    stages = imagine_stages(config, architecture)
    return [rank for stage in stages for rank in _stage(config, stage, memory)]


def _stage(config: Config, stage: UnloadedModel, memory: int) -> list[RankForecast]:
    infer, plan = config.infer, estimate(config, stage, memory)
    free = max(plan.usable - plan.weights - plan.working, 0)
    cache = plan.cache if infer.num_blocks > 0 or infer.max_total_tokens else free
    needs = replace(infer, num_blocks=-1, max_total_tokens=None, prefix_cache=False)
    per_request = estimate(replace(config, infer=needs), stage, 1 << 62).cache // infer.seats
    layers, batch = len(stage.model.stack.layers), cache // per_request if plan.fits else 0
    sizes, ranks = (plan.weights, plan.working, cache, plan.per_token), stage.model.ranks
    members = ranks.layout.members("stage", ranks.rank)
    longest = plan.layout.max_seq_len if plan.fits else 0
    return [RankForecast(rank, layers, *sizes, plan.fits, batch, longest) for rank in members]


def _largest_batch(layout: Layout, ranks: list[RankForecast]) -> int:
    return layout.dp * min(rank.largest_batch for rank in ranks)


def _longest(ranks: list[RankForecast]) -> int:
    return min(rank.max_seq_len for rank in ranks)


def _options(config: Config, architecture: dict[str, Any], memory: int, size: int) -> list[Option]:
    """The usual shapes that fit, on the two least powers of two that have any."""
    options: list[Option] = []
    for devices in (1 << power for power in range(11)):
        if len({option.devices for option in options}) == 2:
            break
        for layout in _shapes(devices) if devices * memory > size else ():
            with suppress(ChituError):  # it doesn't divide
                ranks = _ranks(_with_layout(config, layout), architecture, memory)
                batch, longest = _largest_batch(layout, ranks), _longest(ranks)
                if batch or (config.infer.max_seq_len == "auto" and longest >= USEFUL_CONTEXT):
                    options.append(Option(devices, layout, batch, longest))
    return options


def _shapes(devices: int) -> Iterator[Layout]:
    tp = min(devices, NODE)
    yield Layout(tp=tp, pp=devices // tp)
    if devices > 1:
        yield Layout(dp=devices, ep=devices)
        yield Layout(pp=devices) if devices <= NODE else Layout(tp, devices // tp, ep=devices)


def _with_layout(config: Config, layout: Layout) -> Config:
    sizes: dict[str, Any] = {f"{axis}_size": size for axis, size in vars(layout).items()}
    infer = replace(config.infer, **sizes, pp_layer_partition=None)
    return replace(config, infer=infer)
