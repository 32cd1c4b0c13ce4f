"""When requests are sent."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

Send = Callable[[], Coroutine[Any, Any, None]]


async def by_users(send: Send, requests: int, users: int) -> None:
    """Each user sends its next request as soon as the last has ended."""
    turns = iter(range(requests))

    async def user() -> None:
        for _ in turns:
            await send()

    await asyncio.gather(*(user() for _ in range(users)))


async def at_rate(send: Send, requests: int, rate: float, seed: int) -> None:
    """On a schedule that is fixed beforehand, so a slow server does not slow the arrivals."""
    began = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for due in poisson(requests, rate, seed):
            await asyncio.sleep(began + due - time.perf_counter())
            group.create_task(send())


def poisson(requests: int, rate: float, seed: int) -> Iterator[float]:
    """Seconds from the first arrival to each."""
    rng, due = random.Random(seed), 0.0
    for _ in range(requests):
        yield due
        due += rng.expovariate(rate)
