"""How long one user waits between tokens while another's 8,000-token prompt is being read."""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from chitu import LLM, SamplingParams
from chitu.compat.command_line import parse_command_line
from chitu.utils.processes import run_command
from harness.settings import drafts_only_if_named

LONG = 8000


def main(argv: list[str]) -> None:
    config = drafts_only_if_named(parse_command_line(argv, "benchmark_token_gap.py", __doc__))
    rng = random.Random(0)
    with LLM(config) as llm, ThreadPoolExecutor() as pool:

        def read(length: int, delay: float = 0) -> float:
            time.sleep(delay)
            began = time.perf_counter()
            llm.generate([rng.choices(range(256), k=length)], SamplingParams(max_tokens=1))
            return time.perf_counter() - began

        endless = SamplingParams(max_tokens=None, ignore_eos=True)
        stream = llm.stream_chat([{"role": "user", "content": "Tell me a story."}], endless)
        next(stream)
        arrivals = [time.perf_counter()]
        long, short = pool.submit(read, LONG), pool.submit(read, 64, delay=2)
        for _ in stream:
            arrivals.append(time.perf_counter())
            if long.done():
                break
        stream.close()
        gaps = [b - a for a, b in pairwise(arrivals)]
        print(f"{LONG} tokens were read in {long.result():.1f} s")
        print(f"a 64-token prompt sent meanwhile was answered in {short.result():.2f} s")
        print(
            f"gaps in the stream: median {statistics.median(gaps):.2f} s, longest {max(gaps):.2f} s"
        )


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
