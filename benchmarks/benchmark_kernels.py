"""Each CPU kernel's speed, as a share of what this machine's memory and arithmetic allow.

The shapes are SmolLM2-360M's and Granite 1B-A400M's; for GGUF's types, whose rows may have to be a
multiple of 256, and in the cases named large, they are SmolLM2-1.7B's. CHITU_CPU_ISA picks the
build.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import NamedTuple, cast

import torch
from torch import Tensor

from chitu.config.layout import RankInfo
from chitu.config.schema import InferConfig, Quant
from chitu.engine.hardware import place_cpu_rank
from chitu.errors import ChituError
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.cpu.matrix import NativeMatrix
from chitu.ops.device import untouched_zeros
from chitu.ops.encoding import COMPRESSED
from chitu.ops.select import select_cpu_ops
from chitu.ops.types import Batch, PagedCache
from chitu.utils.processes import run_command
from chitu.weights.formats.gguf import BLOCK_TYPES, BlockSource
from chitu.weights.source import FORMATS, Source, quantized
from harness.ceilings import Ceilings


class Heads(NamedTuple):
    queries: int
    cached: int
    width: int


HIDDEN, INNER, PAGE = 960, 2560, 16
LARGE_HIDDEN, LARGE_INNER = 2048, 8192
EXPERTS, CHOSEN, EXPERT_HIDDEN, EXPERT_INNER = 32, 8, 1024, 512
HEADS = Heads(15, 5, 64)
OTHER_HEADS = {"SmolLM2-1.7B": Heads(32, 32, 64), "Qwen3-0.6B": Heads(16, 8, 128)}
# Slots, the rows of each, and its context: decoding, checking drafts, and prompts.
ATTENTION_STEPS = (
    *((1, 1, 4096), (1, 1, 20_000), (16, 1, 256)),
    *((1, 4, 4096), (1, 4, 20_000), (1, 9, 20_000)),
    *((1, 512, 1024), (1, 512, 4096)),
)


@dataclass(frozen=True)
class Work:
    """One call of a kernel, made once on each of several copies of its data."""

    calls: list[Callable[[], Tensor]]
    rows: int
    bytes: int  # that a call must read from memory
    operations: int
    operand: torch.dtype = torch.bfloat16

    def forward(self) -> Tensor:
        for call in self.calls:
            y = call()
        return y


class Cases:
    def __init__(self, ops: CpuOps, span: int) -> None:
        """Copies fill `span` bytes, so that no call finds its data in a cache."""
        self._ops, self._span = ops, span
        self._matrices = cache(self._copies)

    def __iter__(self) -> Iterator[tuple[str, Callable[[], Work]]]:
        forms = ("bf16/12", "bf16", "int8", "fp8", "Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "MXFP4")
        for form, rows in product(forms, (1, 16, 512)):
            yield f"linear {form}, rows {rows}", partial(self._linear, form, rows)
        for form in ("bf16/12", "bf16", "int8", "Q4_K"):
            yield f"large {form}, rows 128", partial(self._linear, form, 128, large=True)
        for form, rows in product(("bf16/12", "Q4_K"), (1, 16, 512)):
            yield f"experts {form}, rows {rows}", partial(self._experts, form, rows)
        for slots, rows, context in ATTENTION_STEPS:
            name = f"attend {slots} × {rows} of {context}"
            yield name, partial(self._attend, slots, rows, context)
        for context, shared in ((1280, 1024), (20_224, 20_000)):
            name = f"attend 8 × 1 of {context}, {shared} shared"
            yield name, partial(self._attend, 8, 1, context, shared)
        for (model, heads), context in product(OTHER_HEADS.items(), (4096, 20_000)):
            name = f"attend 1 × 1 of {context}, {model}"
            yield name, partial(self._attend, 1, 1, context, heads=heads)

    def _copies(self, form: str, shape: tuple[int, int], least: int) -> list[NativeMatrix]:
        source = _source(form, shape)
        rows, matrices = source.read(slice(0, shape[0])), []
        for _ in range(max(self._span // source.encoding.size(*shape), least)):
            matrices.append(self._ops.matrix(shape, source.encoding, _operand(form), None))
            matrices[-1].write_rows(0, rows)
        return matrices

    def _linear(self, form: str, rows: int, large: bool = False) -> Work:
        shape = (LARGE_INNER, LARGE_HIDDEN) if large or form in BLOCK_TYPES else (INNER, HIDDEN)
        x, every = torch.randn(rows, shape[1]), self._matrices(form, shape, 2)
        pairs = zip(every[0::2], every[1::2], strict=False)
        calls = [partial(self._ops.linear, x, pair, activation="silu") for pair in pairs]
        size = 2 * _source(form, shape).encoding.size(*shape)
        return Work([*calls], rows, size, 4 * rows * shape[0] * shape[1], _operand(form))

    def _experts(self, form: str, rows: int) -> Work:
        shape = (EXPERT_INNER, EXPERT_HIDDEN)
        ups = self._matrices(form, shape, 2 * EXPERTS)
        downs = self._matrices(form, shape[::-1], EXPERTS)
        matrices = [
            each for three in zip(ups[::2], ups[1::2], downs, strict=False) for each in three
        ]
        weights, ids = torch.rand(rows, EXPERTS).topk(CHOSEN)
        run = partial(self._ops.experts, torch.randn(rows, EXPERT_HIDDEN), ids.int(), weights)
        starts = range(0, len(matrices) - 3 * EXPERTS + 1, 3 * EXPERTS)
        calls = [partial(run, matrices[i : i + 3 * EXPERTS], range(EXPERTS)) for i in starts]
        size = 3 * len(ids.unique()) * _source(form, shape).encoding.size(*shape)
        operations = 6 * rows * CHOSEN * EXPERT_INNER * EXPERT_HIDDEN
        return Work([*calls], rows, size, operations, _operand(form))

    def _attend(
        self, slots: int, rows: int, context: int, shared: int = 0, heads: Heads = HEADS
    ) -> Work:
        """The slots have their first `shared` tokens in the same pages, which count once."""
        common, own, width = shared // PAGE, (context - shared) // PAGE, heads.width
        order = torch.randperm(common + slots * own, dtype=torch.int32)
        table = torch.cat([order[:common].expand(slots, -1), order[common:].view(slots, -1)], 1)
        pages = torch.randn(len(order), heads.cached, PAGE, 2 * width).bfloat16()
        # As in the engine, a page has all the layers.
        layers = max(self._span // pages.nbytes, 2)
        every = untouched_zeros((len(pages), layers, *pages.shape[1:]), pages.dtype)
        caches = every.copy_(pages[:, None]).unbind(1)[: None if rows <= 16 else 4]
        positions = torch.arange(context - rows, context).repeat(slots).int()
        batch = Batch(positions, positions, torch.arange(slots).repeat_interleave(rows).int(), {})
        run = partial(self._ops.attend, torch.randn(slots * rows, heads.queries, width), batch)
        how = (range(width, 2 * width), width**-0.5, None)
        cache = partial(PagedCache, table=table, host_table=table.numpy(), transposed=True)
        calls = [partial(run, cache(data), *how) for data in caches]
        seen = int((positions + 1).sum())
        return Work([*calls], slots * rows, pages.nbytes, 4 * seen * heads.queries * width)


def _source(form: str, shape: tuple[int, int]) -> Source:
    if form in BLOCK_TYPES:
        # As scales of any type, these bytes are normal numbers.
        block = BLOCK_TYPES[form]
        size = (shape[0], block.encoding.size(1, shape[1]))
        blocks = torch.randint(0x20, 0x40, size, dtype=torch.uint8)
        return BlockSource.of(shape, block, blocks.__getitem__)
    weights = (torch.randn(shape) / shape[1] ** 0.5).bfloat16()
    source = Source.of_floats(shape, weights.dtype, weights.__getitem__)
    if form in FORMATS:
        return quantized(source, cast(Quant, form))
    return replace(source, encoding=COMPRESSED) if form == "bf16/12" else source


def _operand(form: str) -> torch.dtype:
    return torch.int8 if form == "int8" or form in BLOCK_TYPES else torch.bfloat16


def measure(ops: CpuOps, ceilings: Ceilings, work: Work, rounds: int) -> str:
    """The kernel and the ceilings take turns, as a machine's speed drifts. Each has its best."""
    replay, times, reads, rates = ops.record(work.forward), [], [], []
    for _ in range(rounds):
        reads.append(ceilings.read_rate())
        rates.append(ceilings.arithmetic_rate(work.operand))
        began = time.perf_counter()
        replay(work.rows)
        times.append((time.perf_counter() - began) / len(work.calls))
    read, rate = work.bytes / min(times), work.operations / min(times)
    share, bound = max((read / max(reads), "memory"), (rate / max(rates), "arithmetic"))
    return (
        f"{1e6 * min(times):9.0f}{read / 1e9:8.1f} /{max(reads) / 1e9:5.1f}"
        f"{rate / 1e9:8.0f} /{max(rates) / 1e9:5.0f}{share:7.0%} of {bound}"
    )


def compare_rows(ops: CpuOps, work: Work, counts: list[int], rounds: int) -> str:
    """The time of each count of rows over the first's. They take turns, and each has its median."""
    if not 1 <= min(counts) <= max(counts) <= work.rows:
        raise ChituError(f"--rows must be from 1 to this case's {work.rows}")
    replay = ops.record(work.forward)

    def seconds(rows: int) -> float:
        began = time.perf_counter()
        replay(rows)
        return (time.perf_counter() - began) / len(work.calls)

    times = [[seconds(rows) for rows in counts] for _ in range(rounds)]
    first = statistics.median(turn[0] for turn in times)
    ratios = [statistics.median(turn[i] / turn[0] for turn in times) for i in range(len(counts))]
    return f"{1e6 * first:9.0f}" + "".join(f"{ratio:7.2f}" for ratio in ratios)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mib", type=int, default=512, help="to read: well over the largest cache")
    parser.add_argument("--rows", type=int, nargs="+", help="compare these counts of rows instead")
    args = parser.parse_args(argv)
    if min(args.rounds, args.mib) < 1:
        parser.error("--rounds and --mib must be at least 1")
    cpus = place_cpu_rank(InferConfig(), RankInfo(0, 1))
    if not isinstance(ops := select_cpu_ops("auto", cpus), CpuOps):
        raise ChituError("there are no native kernels to measure")
    every = dict(Cases(ops, args.mib << 20))
    try:
        cases = {name: make for name, make in every.items() if re.search(args.pattern, name)}
    except re.error as error:
        raise ChituError(f"{args.pattern!r} is no regular expression: {error}") from None
    if not cases:
        raise ChituError(f"{args.pattern!r} matches none of: {'; '.join(every)}")
    torch.manual_seed(0)
    title = f"{f'{ops.isa}, threads: {len(cpus)}':38}{'µs':>9}"
    if args.rows:
        print(title + "".join(f"{rows:7}" for rows in args.rows))
        for name, make in cases.items():
            print(f"{name:38}{compare_rows(ops, make(), args.rows, args.rounds)}", flush=True)
        return
    ceilings = Ceilings(ops, args.mib << 20)
    print(f"{title}{'GB/s / most':>15}{'GOP/s / most':>15}")
    for name, make in cases.items():
        print(f"{name:38}{measure(ops, ceilings, make(), args.rounds)}", flush=True)


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
