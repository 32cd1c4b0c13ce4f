"""What a router adds to the time to a first token, and how often its choices hit the cache."""

import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from chitu.compat.command_line import parse_command_line
from chitu.errors import ChituError
from chitu.utils.processes import run_command

PAIRS = 300
CONVERSATIONS, TURNS, PREFIX, TURN = 12, 4, 256, 16


@contextmanager
def serving(*command: str) -> Iterator[http.client.HTTPConnection]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = [f"serve.port={port}", "serve.log_level=error"]
    with subprocess.Popen(
        [sys.executable, "-m", *command, *own], stdout=subprocess.DEVNULL
    ) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    raise ChituError("the server did not start")
                time.sleep(0.2)
            yield http.client.HTTPConnection("127.0.0.1", port)
        finally:
            server.terminate()


def is_healthy(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def complete(connection: http.client.HTTPConnection, prompt: list[int]) -> tuple[float, Any]:
    """One token: its seconds, and the usage."""
    body, began = json.dumps({"prompt": prompt, "max_tokens": 1}), time.perf_counter()
    connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    reply = connection.getresponse().read()
    return time.perf_counter() - began, json.loads(reply)["usage"]


def hit_rate(connection: http.client.HTTPConnection) -> float:
    """Conversations, each on a prefix of its own, take their turns in any order."""
    rng, cached, total = random.Random(0), 0, 0
    histories = [rng.choices(range(256), k=PREFIX) for _ in range(CONVERSATIONS)]
    for history in rng.sample(histories * TURNS, CONVERSATIONS * TURNS):
        history += rng.choices(range(256), k=TURN)
        _, usage = complete(connection, history)
        cached += usage["prompt_tokens_details"]["cached_tokens"]
        total += usage["prompt_tokens"]
    return cached / total


def main(argv: list[str]) -> None:
    parse_command_line(argv, "benchmark_router.py", __doc__)
    with (
        serving("chitu.serve", *argv) as alone,
        serving("chitu", "cluster", "--replicas=1", *argv) as routed,
    ):
        times = []
        for _ in range(PAIRS):  # in turn, so that both see the machine drift alike
            prompt = random.choices(range(256), k=4)
            for connection in (alone, routed):
                time.sleep(0.01)  # the other's threads spin for a moment after a step
                times.append(complete(connection, prompt)[0])
    added = statistics.median(b - a for a, b in zip(times[0::2], times[1::2], strict=True))
    print(f"a first token takes {1000 * statistics.median(times[0::2]):.2f} ms from one server")
    print(f"a router adds {1000 * added:.2f} ms")
    for algorithm in ("round_robin", "cache_aware"):
        choice = f"dp_config.router.load_balancer_algorithm={algorithm}"
        with serving("chitu", "cluster", "--replicas=2", choice, *argv) as router:
            print(f"{algorithm}: {hit_rate(router):.1%} of prompt tokens were cached")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
