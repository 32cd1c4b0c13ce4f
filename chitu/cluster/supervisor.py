"""Keeps a node's workers running. As a program, it is one of them."""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from chitu.config.layout import Layout
from chitu.config.rules import worker_port
from chitu.config.schema import Config
from chitu.utils.processes import end_with_parent, next_pause, run_command, start_module

log = logging.getLogger(__name__)

LONGEST_BACK_OFF = 30.0  # seconds


@dataclass(frozen=True)
class Orders:
    config: Config
    before: int  # ranks of other workers on this node
    others: int


class Supervisor:
    """Its workers end when this process does, however it ends."""

    def __init__(self, workers: list[Config]) -> None:
        # Hears of each death, from another thread, and says whether to start that worker again.
        self.on_death: Callable[[str], bool] = lambda _: True
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._children: set[subprocess.Popen[bytes]] = set()
        sizes = [Layout.of(each.infer).world // each.infer.num_nodes for each in workers]
        self._orders = [
            Orders(config, sum(sizes[:number]), sum(sizes) - sizes[number])
            for number, config in enumerate(workers)
        ]

    def start(self) -> None:
        for orders in self._orders:
            threading.Thread(target=self._keep, args=(orders,), daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            children = list(self._children)
        for child in children:
            assert child.stdin
            with suppress(OSError):
                child.stdin.close()
        for child in children:
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            child.kill()

    def _keep(self, orders: Orders) -> None:
        name, pause = f"The worker on port {worker_port(orders.config.dp_config)}", 0.0
        while not self._closing.wait(pause):
            began, status = time.monotonic(), self._run(orders)
            how = (
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            )
            if self._closing.is_set() or not self.on_death(f"{name} {how}."):
                return
            pause = next_pause(pause, time.monotonic() - began, 0.1, LONGEST_BACK_OFF)
            log.warning("%s %s. It starts again in %g s.", name, how, pause)

    def _run(self, orders: Orders) -> int:
        with self._lock:
            if self._closing.is_set():
                return 0
            # In a session of its own, as Ctrl-C is for the router, which needs it while it drains.
            child = start_module(
                __spec__.name, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
            )
            self._children.add(child)
        assert child.stdin
        with suppress(OSError, ValueError):
            child.stdin.write(msgspec.json.encode(orders) + b"\n")
        status = child.wait()
        with self._lock:
            self._children.remove(child)
            child.stdin.close()
        return status


def _be_a_worker(_: list[str]) -> None:
    from chitu.cluster.replica import run_worker

    orders = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    end_with_parent()
    run_worker(orders.config, orders.before, orders.others)


if __name__ == "__main__":
    run_command(_be_a_worker, sys.argv[1:], serves=True)
