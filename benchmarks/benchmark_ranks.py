"""What splitting a model costs: one rank on all cores, beside TP 2 and PP 2 on half of them each.

Sixteen users send 24 requests of 64-192 tokens in and 32-96 out. The layouts stay loaded and take
turns, as the machine's speed drifts.
"""

import random
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import replace

from chitu import LLM, SamplingParams
from chitu.compat.command_line import parse_command_line
from chitu.utils.processes import run_command
from harness.settings import drafts_only_if_named

USERS, REQUESTS, ROUNDS = 16, 24, 3
LAYOUTS = {"one rank": {}, "TP 2": {"tp_size": 2}, "PP 2": {"pp_size": 2}}


def throughput(llm: LLM, seed: int) -> float:
    sizes, ids = random.Random(0), random.Random(seed)
    prompts = [ids.choices(range(1000, 40000), k=sizes.randint(64, 192)) for _ in range(REQUESTS)]
    lengths = [sizes.randint(32, 96) for _ in prompts]
    began = time.perf_counter()
    llm.generate(
        prompts, [SamplingParams(max_tokens=n, temperature=0, ignore_eos=True) for n in lengths]
    )
    return sum(lengths) / (time.perf_counter() - began)


def main(argv: list[str]) -> None:
    config = drafts_only_if_named(parse_command_line(argv, "benchmark_ranks.py", __doc__))
    infer = replace(config.infer, max_reqs=USERS, max_seq_len=512)
    speeds: dict[str, list[float]] = {name: [] for name in LAYOUTS}
    with ExitStack() as stack:
        llms = {
            name: stack.enter_context(LLM(replace(config, infer=replace(infer, **sizes))))
            for name, sizes in LAYOUTS.items()
        }
        for seed in range(ROUNDS):
            for name, llm in llms.items():
                speeds[name].append(throughput(llm, seed))
                print(f"round {seed + 1}: {name:8} {speeds[name][-1]:6.1f} tokens/s", flush=True)
    for name, rounds in speeds.items():
        share = statistics.median(a / b for a, b in zip(rounds, speeds["one rank"], strict=True))
        print(f"{name:8} {statistics.median(rounds):6.1f} output tokens/s, {share:.0%} of one rank")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
