"""What one user's largest requests do to everyone else: to a stream, to /health and to a newcomer.

Exits with 1 if any of those waits for half a second, or if the front exceeds 500 MiB.
It needs the test extra. Arguments that it does not know go to the server.
"""

import argparse
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "test"))
try:
    import psutil

    from support.server import SMOLLM, Server, wait_until
except ModuleNotFoundError as error:
    sys.exit(f"error: this needs {error.name}, of the test extra: run script/setup.sh test")

MOST_SECONDS, MOST_MIB = 0.5, 500
COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"

Case = tuple[
    str, str, list[dict[str, Any]]
]  # its name, its route, and bodies that are sent at once


def cases() -> Iterator[Case]:
    """Each kind beyond its limit, and just within it."""

    def text(prompt: str) -> dict[str, Any]:
        return {"prompt": prompt, "return_token_strs": True}

    def scored(tokens: int, n: int) -> dict[str, Any]:
        return {"prompt": [500] * tokens, "n": n, "echo": True, "logprobs": 20, "max_tokens": 1}

    def held_to(**structure: Any) -> dict[str, Any]:
        return {"prompt": "Hi", "max_tokens": 32, "structured_outputs": structure}

    def schema(name: str, count: int) -> dict[str, Any]:
        return {"properties": {f"{name}{i}": {"type": "string"} for i in range(count)}}

    yield "/tokenize of a million 龘", "/tokenize", [text("龘" * 10**6)]
    yield "/tokenize of 1 MiB of 龘, twice", "/tokenize", [text("龘" * (2**20 // 3))] * 2
    yield "/tokenize of 1 MiB of words, twice", "/tokenize", [text("a b " * 2**18)] * 2
    yield "/detokenize of 1.09 million ids", "/detokenize", [{"tokens": [500] * 1_090_000}]
    yield "a million unknown keys", COMPLETE, [{f"k{i}": 0 for i in range(10**6)}]
    yield "390,000 unknown keys", COMPLETE, [{f"k{i}": 0 for i in range(390_000)}]
    yield "a prompt of five million ids", COMPLETE, [{"prompt": [50] * 5 * 10**6}]
    yield "8 prompts of 1.09 million ids", COMPLETE, [{"prompt": [500] * 1_090_000}] * 8
    yield "8 prompts of 15 MiB", COMPLETE, [{"prompt": "a b " * (15 * 2**18)}] * 8
    yield "90,000 messages", CHAT, [{"messages": [{"role": "user", "content": "a"}] * 90_000}]
    yield "n=128, echo, logprobs=20, 400 tokens", COMPLETE, [scored(400, 128)]
    yield "n=128, echo, logprobs=20, 10,000 tokens", COMPLETE, [scored(10_000, 128)]
    yield "n=24, echo, logprobs=20, 400 tokens", COMPLETE, [scored(400, 24)]
    yield "4 large schemas", COMPLETE, [held_to(json=schema(name, 3000)) for name in "abcd"]
    yield "4 slow regexes", COMPLETE, [held_to(regex=f"{name}?" * 10_000) for name in "abcd"]
    yield "a regex with a million states", COMPLETE, [held_to(regex="[0-9]{12}(a{1000}){1000}")]
    yield "an ambiguous grammar", COMPLETE, [held_to(grammar='start: s "!"\ns: s s | /[a-z ]/')]
    forced = f'start: /[0-9]{{12}}/ y{{1000}}\ny: X{{1000}}\nX: "{"a" * 1000}"'
    yield "a gigabyte of forced text", COMPLETE, [held_to(grammar=forced)]


def measure(server: Server, path: str, bodies: list[dict[str, Any]]) -> tuple[str, list[float]]:
    """The replies' statuses; and the longest gap, /health and newcomer, and the front's MiB."""
    contents = [json.dumps(body, ensure_ascii=False, separators=",:").encode() for body in bodies]
    front, done = psutil.Process(server.process.pid), threading.Event()

    def slowest(call: Callable[[], object]) -> float:
        worst = 0.0
        while not done.wait(0.05):
            began = time.perf_counter()
            call()
            worst = max(worst, time.perf_counter() - began)
        return worst

    def peak() -> float:
        most = 0
        while not done.wait(0.02):
            most = max(most, front.memory_info().rss)
        return most / 2**20

    def longest_gap(stream: Iterator[object]) -> float:
        times = [time.perf_counter()]
        for _ in stream:
            times.append(time.perf_counter())
            if done.is_set():
                break
        return max(b - a for a, b in pairwise(times))

    def newcomer() -> None:
        server.http.post("/tokenize", json={"prompt": "Hi"}).raise_for_status()

    wait_until(server.is_idle)
    with (
        server.complete("Hi", max_tokens=8000, ignore_eos=True, stream=True) as stream,
        ThreadPoolExecutor(4 + len(contents)) as pool,
    ):
        next(stream)
        watchers = [pool.submit(longest_gap, stream), pool.submit(slowest, server.health)]
        watchers += [pool.submit(slowest, newcomer), pool.submit(peak)]
        try:
            replies = list(pool.map(lambda each: server.http.post(path, content=each), contents))
            time.sleep(0.2)
        finally:
            done.set()
        figures = [watcher.result() for watcher in watchers]
    return ",".join(sorted({str(reply.status_code) for reply in replies})), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    options, overrides = parser.parse_known_args()
    named = any(each.startswith("models") for each in overrides)
    passed = True
    with Server(None if named else SMOLLM, "infer.max_seq_len=8192", *overrides) as server:
        server.ready()
        print(f"{'request':42}status  gap, s  /health, s  newcomer, s  front, MiB")
        for name, path, bodies in cases():
            if options.only in name:
                status, (gap, health, newcomer, mib) = measure(server, path, bodies)
                print(f"{name:42}{status:>6}{gap:8.2f}{health:12.2f}{newcomer:13.2f}{mib:12.0f}")
                passed &= max(gap, health, newcomer) < MOST_SECONDS and mib < MOST_MIB
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
