"""A model's decode and prefill rates, as shares of what its GPU is measured to do.

python benchmarks/benchmark_gpu.py models=Qwen3-8B debug.skip_model_load=true
"""

import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from itertools import count
from math import prod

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

PROMPT, OUTPUT, ROUNDS = 4096, 128, 3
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


def generate(engine: Engine, number: int, prompt: int, output: int) -> None:
    tokens = random.Random(number).choices(range(256), k=prompt)  # so that no prefix is cached
    request = Request(id=number, prompt=tokens, max_tokens=output, sampling=Sampling(temperature=0))
    engine.scheduler.add(request, time.monotonic())
    while not engine.scheduler.idle:
        engine.step()


def times(config: Config) -> tuple[Ready, float, float]:
    """The seconds that a decoded token takes, and a prompt."""
    engine, ready = start_engine(config, lambda: None, lambda: Vocabulary(1 << 30))
    numbers = count()
    first = seconds(lambda: generate(engine, next(numbers), 4, 1))
    rest = seconds(lambda: generate(engine, next(numbers), 4, 1 + OUTPUT)) - first
    return ready, rest / OUTPUT, seconds(lambda: generate(engine, next(numbers), PROMPT, 1))


def main(argv: list[str]) -> None:
    config = parse_command_line(["infer.device=cuda", *argv], "benchmark_gpu.py", __doc__)
    setup_logging("benchmark", config.serve.log_level)
    if Layout.of(config.infer).world > 1:
        raise ChituError("this measures one GPU")
    size, operations = needs(config)
    ready, token, prompt = times(config)
    gc.collect()  # the cache has had all the memory
    bandwidth, rate = ceilings(torch.device("cuda"))

    print(f"{torch.cuda.get_device_name()} ({ready.isa}), {ready.attention} attention")
    print(f"GPU:     {bandwidth / 1e9:,.0f} GB/s, {rate / 1e12:,.0f} TFLOP/s")
    share = size / token / bandwidth
    print(f"decode:  {1 / token:,.1f} tokens/s at batch 1, {share:.0%} of bandwidth (aim: 75%)")
    share = operations / prompt / rate
    print(f"prefill: {PROMPT / prompt:,.0f} tokens/s, {share:.0%} of the matrix rate (aim: 60%)")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
