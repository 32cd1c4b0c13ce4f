"""Times the scheduler alone: planning a step and taking its result, with no model behind it.

Requests have 256 tokens in and 64 to 192 out. Each one that ends is replaced, so the queue keeps
its length, and the figures include admission, the prefix tree and eviction.
"""

import argparse
import gc
import random
import statistics
import time
from itertools import count

from chitu.config.schema import InferConfig
from chitu.protocol.cache import CacheLayout, PageGroup
from chitu.protocol.messages import Request
from chitu.protocol.step import StepResult
from chitu.scheduler.block_manager import BlockManager
from chitu.scheduler.budget import TokenBudget
from chitu.scheduler.drafting import DraftBudget
from chitu.scheduler.policies import WaitingQueue, load_policies
from chitu.scheduler.scheduler import Scheduler
from chitu.utils.machine import defer_full_collections

LOADS = [(256, 0), (256, 2500), (1024, 10_000), (4096, 40_000)]


def measure(running: int, waiting: int, policy: str, steps: int) -> tuple[list[float], float]:
    """Each step's milliseconds, and the mean number of requests in a step."""
    layout = CacheLayout(16, (PageGroup(None, 32 * running, 32),), 512)
    infer = InferConfig(prefill_chunk_size=8 * running, mtp_size=1)
    scheduler = Scheduler(
        BlockManager(layout, prefix_cache=True),
        WaitingQueue(load_policies(policy, 0), max_wait=30),
        TokenBudget(infer, 512),
        DraftBudget(infer),
        slots=running,
        conservativeness=0.3,
    )
    rng, ids = random.Random(0), count()
    systems = [rng.choices(range(250), k=64) for _ in range(8)]
    missing, times, sizes = running + waiting, [], []
    for now in range(-200, steps):  # the first ones fill the slots and the cache
        prompts = [rng.choice(systems) + list(rng.randbytes(192)) for _ in range(missing)]
        requests = [
            Request(id=next(ids), prompt=p, max_tokens=rng.randint(64, 192)) for p in prompts
        ]
        result = StepResult({slot: [7] for slot in range(running)})
        began = time.perf_counter()
        for request in requests:
            scheduler.add(request, now / 50)
        step = scheduler.schedule(now / 50)
        outputs = scheduler.update(result)
        times.append(1e3 * (time.perf_counter() - began))
        sizes.append(len(step.slots))
        missing = sum(output.finish is not None for output in outputs)
    gc.collect()
    return times[-steps:], statistics.mean(sizes[-steps:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="request_preset,prefill_first")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    defer_full_collections()  # as the engine does
    print("  slots  waiting  in a step  mean ms   p99 ms  µs per request")
    for running, waiting in LOADS:
        times, size = measure(running, waiting, args.policy, args.steps)
        mean, p99 = statistics.mean(times), statistics.quantiles(times, n=100)[-1]
        each = 1e3 * mean / (running + waiting)
        print(f"{running:7}{waiting:9}{size:11.0f}{mean:9.2f}{p99:9.2f}{each:16.2f}")


if __name__ == "__main__":
    main()
