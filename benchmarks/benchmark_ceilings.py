"""A dense model's speed on a CPU, as a share of what this machine's memory and arithmetic allow.

For example: gemma-3-1b-it debug.skip_model_load=true
"""

import argparse
import random
import sys
import time
from dataclasses import replace
from itertools import count, pairwise
from math import prod
from statistics import median

import torch

from chitu.checkpoint import architecture_at_hand
from chitu.compat.command_line import parse_command_line
from chitu.config.layout import Layout, RankInfo
from chitu.engine.core import Engine
from chitu.engine.hardware import place_cpu_rank
from chitu.engine.memory import imagine_stages
from chitu.engine.model import UnloadedModel
from chitu.engine.startup import start_engine
from chitu.errors import ChituError
from chitu.layers.mlp import ParallelMLP
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.select import select_cpu_ops
from chitu.protocol.messages import Request, Sampling, Vocabulary
from chitu.utils.processes import run_command
from harness.ceilings import Ceilings

DECODED = 24


def work_of(unloaded: UnloadedModel) -> tuple[int, int]:
    """The bytes of weights that decoding reads, and the operations of products, for a token.

    Neither counts attention or anything else, so a share that is made from them errs low.
    """
    model, last = unloaded.model, unloaded.model.stack.layers[-1]
    if model.has_experts or not (last.mixer and last.mixer.states):
        raise ChituError("this counts only models in which every token meets every layer's weights")
    assert model.head and isinstance(last.mlp, ParallelMLP)
    layers = {m: s for m, s in unloaded.weights.matrices.items() if m.role == "projection"}
    size = sum(s.size for s in layers.values()) + unloaded.weights.matrices[model.head.table].size
    # Only a prompt's last token goes through the last MLP and the head.
    return size, sum(2 * prod(m.shape) for m in layers if m not in last.mlp.mlp.matrices)


def token_times(engine: Engine, number: int, prompt: int, tokens: int) -> list[float]:
    """The seconds that each token of one answer took."""
    ids = random.Random(number).choices(range(256), k=prompt)
    sampling, times = Sampling(temperature=0), [time.perf_counter()]
    engine.scheduler.add(Request(id=number, prompt=ids, max_tokens=tokens, sampling=sampling), 0)
    while not engine.scheduler.idle:
        if any(output.tokens for output in engine.step()):
            times.append(time.perf_counter())
    return [b - a for a, b in pairwise(times)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=1024)
    parser.add_argument("--mib", type=int, default=512)
    options, rest = parser.parse_known_args(argv)
    config = parse_command_line(rest, "benchmark_ceilings.py", __doc__)
    if min(vars(options).values()) < 1 or Layout.of(config.infer).world > 1:
        raise ChituError("this takes one rank, and --rounds, --prompt and --mib of at least 1")
    alone = {
        "device": "cpu",
        "max_reqs": 1,
        "mtp_size": 1,
        "max_seq_len": options.prompt + DECODED + 4,
    }
    config = replace(config, infer=replace(config.infer, prefix_cache=False, **alone))
    [unloaded] = imagine_stages(config, architecture_at_hand(config))
    (size, operations), rank = work_of(unloaded), RankInfo(0, 1)
    [operand] = {
        unloaded.precision.coarsest(matrix, source.encoding)
        for matrix, source in unloaded.weights.matrices.items()
        if matrix.role == "projection"
    }
    operand = torch.float32 if operand == torch.float16 else operand
    if not isinstance(ops := select_cpu_ops("auto", place_cpu_rank(config.infer, rank)), CpuOps):
        raise ChituError("there are no native kernels to measure")
    ceilings, numbers = Ceilings(ops, options.mib << 20), count()
    engine, _ = start_engine(config, lambda: None, lambda: Vocabulary(1 << 30), rank)

    # The model and the ceilings take turns, as a machine's speed drifts. Each has its best.
    reads, rates, tokens, prompts = [], [], [], []
    for _ in range(options.rounds):
        reads.append(ceilings.read_rate())
        tokens.append(median(token_times(engine, next(numbers), 4, DECODED)[1:]))
        rates.append(ceilings.arithmetic_rate(operand))
        prompts.append(token_times(engine, next(numbers), options.prompt, 1)[0] / options.prompt)
    for name, seconds, amount, most, unit in (
        ("one user", min(tokens), size, max(reads), "GB/s"),
        (f"a prompt of {options.prompt:,}", min(prompts), operations, max(rates), "GOP/s"),
    ):
        rate = amount / seconds
        print(
            f"{name}: {1 / seconds:.1f} tokens/s, {rate / 1e9:.1f} of {most / 1e9:.1f} {unit}, "
            f"{rate / most:.0%}"
        )


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
