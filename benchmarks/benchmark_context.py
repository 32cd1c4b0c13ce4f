"""How a decoded token's time and the process's memory grow with its context.

For example: models=GLM-5-FP8 debug.miniature=true
"""

import mmap
import random
import statistics
import sys
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from chitu.compat.command_line import parse_command_line
from chitu.config.layout import RankInfo
from chitu.engine.startup import start_engine
from chitu.protocol.messages import Request, Sampling, Vocabulary
from chitu.utils.processes import run_command
from harness.settings import drafts_only_if_named

CONTEXTS, STEPS = (2_000, 20_000), 100


def main(argv: list[str]) -> None:
    config = drafts_only_if_named(parse_command_line(argv, "benchmark_context.py", __doc__))
    infer = replace(config.infer, max_reqs=1, max_seq_len=max(CONTEXTS) + STEPS)
    config = replace(config, infer=infer)
    engine, _ = start_engine(config, lambda: None, lambda: Vocabulary(256), RankInfo(0, 1))
    for number, context in enumerate(CONTEXTS):
        prompt = random.Random(number).choices(range(256), k=context)
        engine.scheduler.add(
            Request(id=number, prompt=prompt, max_tokens=STEPS, sampling=Sampling(temperature=0)), 0
        )
        times = []
        while not engine.scheduler.idle:
            if engine.step():
                times.append(time.perf_counter())
        step = statistics.median(b - a for a, b in pairwise(times))
        print(f"{context:,} tokens: {1000 * step:.2f} ms a token, {resident() / 2**20:.0f} MiB")


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
