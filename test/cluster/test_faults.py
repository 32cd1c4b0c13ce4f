"""Workers freeze and die, and a cable is pulled, while requests keep coming."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import pytest

from support.cluster import PD, body, expected, stream, wait_for_health, workers
from support.network import inside, ip, two_hosts
from support.server import Server, wait_until

pytestmark = pytest.mark.slow

BOTH = (
    f"{PD}.enabled=true",
    "dp_config.timeout=2",
    "infer.num_threads=1",
    "infer.bind_thread_to_cpu=none",
)
# Prefill and then decode workers: the host of each, and its port.
ADDRESSES = [(1, 7001), (2, 7002), (1, 7003), (2, 7004)]


def listed(addresses):
    return "[" + ",".join(f"{{host:10.77.0.{host},port:{port}}}" for host, port in addresses) + "]"


def test_every_request_ends_well_and_every_pool_drains(tiny):
    bodies = [body([n, *range(20, 20 + 30 * n)], 60, seed=n) for n in range(2, 8)]
    truth, results, stop = expected(tiny, bodies), [], threading.Event()

    def keep_asking(first):
        for number in cycle([first, first + 1]):
            results.append((number, stream(router, bodies[number])))
            if stop.is_set():
                return

    def some_more():
        goal = len(results) + 6
        wait_until(lambda: len(results) >= goal)

    def drained():
        """A worker that has come back reports what it still holds."""
        return router.is_idle() and not any(each["running"] for each in workers(router))

    with ExitStack() as stack:
        hosts, nodes = stack.enter_context(two_hosts()), []
        for host, port in ADDRESSES:
            where = (
                f"dp_config.scheduler_base_host=10.77.0.{host}",
                f"dp_config.scheduler_base_port={port}",
            )
            with inside(hosts[host - 1]):
                nodes.append(
                    stack.enter_context(Server(tiny, *BOTH, "dp_config.enabled=true", *where))
                )
        stack.enter_context(inside(hosts[0]))
        lists = (
            f"prefill_schedulers={listed(ADDRESSES[:2])}",
            f"decode_schedulers={listed(ADDRESSES[2:])}",
        )
        own = [f"dp_config.router.{each}" for each in ("is_router=true", *lists)]
        router = stack.enter_context(Server(tiny, *BOTH, *own)).ready()
        pool = stack.enter_context(ThreadPoolExecutor(5))
        stack.callback(stop.set)
        clients = [pool.submit(keep_asking, first) for first in range(5)]

        some_more()
        os.killpg(nodes[0].process.pid, signal.SIGSTOP)  # a whole prefill worker
        nodes[3].engine.suspend()  # and only the rank of a decode worker
        wait_for_health(router, 0, 1, 1, 0)
        some_more()
        os.killpg(nodes[0].process.pid, signal.SIGCONT)
        nodes[3].engine.resume()
        wait_for_health(router, 1, 1, 1, 1)
        some_more()

        ip(f"-n {hosts[1]} link set cable down").check_returncode()
        wait_for_health(router, 1, 0, 1, 0)
        wait_until(lambda: all("has been silent" in node.log for node in nodes[1::2]))
        some_more()
        ip(f"-n {hosts[1]} link set cable up").check_returncode()
        wait_for_health(router, 1, 1, 1, 1)
        some_more()

        nodes[0].kill()  # those that were cut off live on, to show their pools
        nodes[2].engine.kill()
        wait_for_health(router, 0, 1, 0, 1)
        some_more()
        stop.set()
        for client in clients:
            client.result()
        wait_until(drained)
        assert "resumes from token" in router.log
        assert not any("Traceback" in each.log for each in (router, *nodes))

    errors = [result for _, result in results if isinstance(result, str)]
    assert all("worker" in error or "cache" in error for error in errors) and len(errors) < 6
    assert all(result == truth[n] for n, result in results if not isinstance(result, str))
