"""How a server's engines share a machine: each gets part of the memory, and turns at the cores."""

import fcntl
import os
import time
from dataclasses import replace

import torch

from chitu.checkpoint import architecture_at_hand
from chitu.config.layout import Layout
from chitu.config.schema import Config, InferConfig
from chitu.engine.memory import estimate, imagine_stages, rank_budget
from chitu.protocol.messages import MemoryNeeds
from chitu.utils.machine import memory_budget

_UNLIMITED = 1 << 62
# Seconds. The threads of the engine whose turn has ended spin on for 2 ms.
_SHORTEST_TURN, _LONGEST_TURN = 0.03, 0.25


def memory_needs(config: Config) -> MemoryNeeds:
    """From config.json alone. Every rank is taken to need as much as the largest."""
    infer, gpus = config.infer, _gpus(config.infer)
    config = replace(config, infer=replace(infer, device="cuda" if gpus else "cpu"))
    stages = imagine_stages(config, architecture_at_hand(config))
    plans = [estimate(config, stage, _UNLIMITED) for stage in stages]
    is_fixed = infer.num_blocks > 0 or infer.max_total_tokens
    static = [(plan.weights + plan.drafter + plan.working, plan) for plan in plans]
    least = max(size + max(p.min_cache, p.cache if is_fixed else 0) for size, p in static)
    return MemoryNeeds(
        devices=[f"GPU {gpu}" for gpu in gpus] or ["the CPU"] * Layout.of(infer).world,
        available=torch.cuda.mem_get_info(gpus[0])[0] if gpus else memory_budget().amount,
        least=least,
        # The checkpoint may turn out larger than config.json suggests.
        most=max(least, *(size + plan.cache for size, plan in static)) + least // 8,
    )


def with_memory_limit(config: Config, size: int) -> Config:
    """Limits rank 0 to `size` bytes of what is free now. The other ranks take its cache layout."""
    infer, gpus = config.infer, _gpus(config.infer)
    world = Layout.of(infer).world
    free = torch.cuda.mem_get_info(gpus[0])[0] if gpus else rank_budget(world).amount
    share = min(infer.memory_utilization, size / max(free, 1))
    return replace(config, infer=replace(infer, memory_utilization=share))


def _gpus(infer: InferConfig) -> list[int]:
    if infer.device == "cpu" or not torch.cuda.is_available():
        return []
    return list(infer.device_ids or range(Layout.of(infer).world))


class CoreLock:
    """A lock that busy engines take in turn, so that one at a time has the cores.

    A step waits for its slowest thread, so engines that computed at once would stall each other.
    The kernel releases the lock of an engine that dies.
    """

    def __init__(self, folder: str) -> None:
        self._queue, self._cores = (
            os.open(f"{folder}/{name}", os.O_CREAT | os.O_RDWR, 0o600)
            for name in ("queue", "cores")
        )
        self._until: float | None = None

    def acquire(self) -> None:
        if self._until is not None:
            return
        asked = time.monotonic()
        # flock is not fair. The next in line holds the queue, so the last holder can't go again.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._cores, fcntl.LOCK_EX)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        now = time.monotonic()
        # An engine with short steps still gets its share beside one with long steps.
        self._until = now + min(max((now - asked) / 2, _SHORTEST_TURN), _LONGEST_TURN)

    def end_step(self, *, has_more: bool) -> None:
        if self._until is not None and (not has_more or time.monotonic() > self._until):
            self._until = None
            fcntl.flock(self._cores, fcntl.LOCK_UN)
