"""A model's decode and prefill rates, as shares of what its GPU is measured to do.

python benchmarks/benchmark_gpu.py models=Qwen3-8B debug.skip_model_load=true [--json FILE]
"""

import gc
import json
import random
import statistics
import sys
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from math import prod
from pathlib import Path

import torch

from chitu.checkpoint import architecture_at_hand
from chitu.compat.command_line import parse_command_line
from chitu.config.layout import Layout
from chitu.config.schema import Config
from chitu.engine.core import Engine
from chitu.engine.memory import imagine_stages
from chitu.engine.startup import start_engine
from chitu.errors import ChituError
from chitu.protocol.messages import Ready, Request, Sampling, Vocabulary
from chitu.utils.processes import run_command, setup_logging
from harness.settings import drafts_only_if_named

PROMPT, OUTPUT, ROUNDS = 4096, 128, 3
GREEDY = Sampling(temperature=0)
BUFFER, SIDE = 2 << 30, 8192  # bytes to copy, and the side of a matrix


def seconds(work: Callable[[], object]) -> float:
    """The median, after a round that warms up."""
    times = []
    for _ in range(1 + ROUNDS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def ceilings(place: torch.device) -> tuple[float, float]:
    """Bytes a second of a copy, read and written; and operations a second of a bfloat16 product."""
    source, target = torch.empty(2, BUFFER, dtype=torch.uint8, device=place)
    a, b = torch.randn(2, SIDE, SIDE, dtype=torch.bfloat16, device=place)
    copying = seconds(lambda: [target.copy_(source) for _ in range(20)])
    multiplying = seconds(lambda: [a @ b.T for _ in range(20)])
    return 20 * 2 * BUFFER / copying, 20 * 2 * SIDE**3 / multiplying


def needs(config: Config) -> tuple[int, int]:
    """The bytes of weights that a token reads, and the operations of a prompt."""
    [whole] = imagine_stages(config, architecture_at_hand(config))
    model, sources = whole.model, whole.weights.matrices
    if model.has_experts:
        raise ChituError("this counts every weight as read, so it needs a model without experts")
    assert model.head
    layers = [matrix for matrix in sources if matrix.role != "table"]
    size = sum(sources[m].encoding.size(*m.shape) for m in (*layers, model.head.table))
    pair = sum(m.heads.queries * (m.heads.key + len(m.heads.values)) for m in model.mixers)
    return size, 2 * PROMPT * sum(prod(m.shape) for m in layers) + pair * PROMPT * (PROMPT + 1)


def generate(engine: Engine, numbers: Iterator[int], users: int, prompt: int, output: int) -> None:
    for number in islice(numbers, users):
        tokens = random.Random(number).choices(range(256), k=prompt)  # so that none is cached
        request = Request(id=number, prompt=tokens, max_tokens=output, sampling=GREEDY)
        engine.scheduler.add(request, time.monotonic())
    while not engine.scheduler.idle:
        engine.step()


def times(config: Config) -> tuple[Ready, float, float, float]:
    """The seconds of a decoding step for one user, and for a full server; and of a prompt."""
    engine, ready = start_engine(config, lambda: None, lambda: Vocabulary(1 << 30))
    run = partial(generate, engine, count())

    def step(users: int) -> float:
        first = seconds(partial(run, users, 4, 1))
        return (seconds(partial(run, users, 4, 1 + OUTPUT)) - first) / OUTPUT

    return ready, step(1), step(ready.slots), seconds(partial(run, 1, PROMPT, 1))


def main(argv: list[str]) -> None:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--json", type=Path)
    options, rest = parser.parse_known_args(argv)
    config = drafts_only_if_named(
        parse_command_line(["infer.device=cuda", *rest], "benchmark_gpu.py", __doc__)
    )
    setup_logging("benchmark", config.serve.log_level)
    if Layout.of(config.infer).world > 1:
        raise ChituError("this measures one GPU")
    size, operations = needs(config)
    ready, token, full_step, prompt = times(config)
    gc.collect()  # the cache has had all the memory
    bandwidth, rate = ceilings(torch.device("cuda"))

    read, multiplied = size / token / bandwidth, operations / prompt / rate
    print(f"{torch.cuda.get_device_name()} ({ready.isa}), {ready.attention} attention")
    print(f"GPU:       {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.0f} TFLOP/s")
    print(f"one user:  {1 / token:,.1f} tokens/s, {read:.0%} of bandwidth (aim: 80%)")
    print(f"{ready.slots} users: {ready.slots / full_step:,.0f} tokens/s")
    print(f"a prompt:  {PROMPT / prompt:,.0f} tokens/s, {multiplied:.0%} of the rate (aim: 65%)")
    if options.json:
        figures = {
            "attention": ready.attention,
            "copied_bytes_per_second": bandwidth,
            "operations_per_second": rate,
            "one_user": {"tokens_per_second": 1 / token, "share": read},
            "all_users": {"tokens_per_second": ready.slots / full_step, "users": ready.slots},
            "prompt": {"tokens_per_second": PROMPT / prompt, "share": multiplied},
        }
        options.json.write_text(json.dumps(figures))


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
