"""Rounds of concurrent streams on a tiny random model, of which a third hang up.

Exits with 1 on an error, on cache pages that stay held, or on memory that keeps growing.
It needs the test extra. Arguments that it does not know go to the server.
"""

import argparse
import asyncio
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "test"))
from support.checkpoints import save_checkpoint
from support.server import PATIENCE, Server, wait_until

MAX_TOKENS = 64
WARM_UP_ROUNDS = 3  # the cache's pages and the allocators' arenas are touched only when first used
SLACK_MIB = 8  # allocators wander by a few; a leak of 1 KB a request exceeds it in ten rounds


class Round(NamedTuple):
    seconds: float
    outcomes: Counter[str]  # "finished", "hung up", or an error's text
    idle: bool
    held: float  # share of the cache
    rss_mib: dict[str, float]

    @property
    def errors(self) -> Counter[str]:
        return Counter({k: n for k, n in self.outcomes.items() if k not in ("finished", "hung up")})


async def events(port: int, body: dict[str, Any]) -> AsyncIterator[bytes]:
    """The status line, then each event. An SDK would take more of the CPU than the server does."""
    content = json.dumps(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(
            "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
            f"{content}".encode()
        )
        yield (await reader.readline()).strip()
        async for line in reader:
            if line.startswith(b"data: "):
                yield line.removeprefix(b"data: ").strip()


async def stream(port: int, prompt: list[int], hang_up_after: int | None) -> str:
    body = {"prompt": prompt, "max_tokens": MAX_TOKENS, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    tokens = 0
    async with asyncio.timeout(PATIENCE), aclosing(events(port, body)) as lines:
        if (status := await anext(lines)) != b"HTTP/1.1 200 OK":
            return status.decode() or "no reply"
        while hang_up_after is None or tokens < hang_up_after:
            line = await anext(lines, None)
            if line is None:
                return "cut short"
            if line == b"[DONE]":
                return "finished" if tokens == MAX_TOKENS else f"only {tokens} tokens"
            chunk = json.loads(line)
            if "error" in chunk:
                return chunk["error"]["message"]
            tokens += len(chunk["choices"][0]["token_ids"])
    return "hung up"


async def swarm(port: int, count: int, rng: random.Random) -> Counter[str]:
    """Half of those that hang up do so at once, while queued, and half in mid-stream."""
    shared = rng.choices(range(256), k=32)
    streams = [
        stream(
            port,
            shared + rng.choices(range(256), k=rng.randint(1, 96)),
            None if index % 3 else rng.choice([0, rng.randrange(1, MAX_TOKENS)]),
        )
        for index in range(count)
    ]
    outcomes = await asyncio.gather(*streams, return_exceptions=True)
    return Counter(each if isinstance(each, str) else repr(each) for each in outcomes)


def run_round(server: Server, count: int, rng: random.Random) -> Round:
    began = time.perf_counter()
    outcomes = asyncio.run(swarm(server.port, count, rng))
    seconds = time.perf_counter() - began
    with suppress(AssertionError):  # the last hang-ups may still be on their way
        wait_until(server.is_idle)
    processes = {"front": psutil.Process(server.process.pid), "engine": server.engine}
    rss = {name: process.memory_info().rss / 2**20 for name, process in processes.items()}
    return Round(seconds, outcomes, server.is_idle(), server.metric("kv_cache_usage_ratio"), rss)


def faults(rounds: list[Round]) -> list[str]:
    errors = sum((each.errors for each in rounds), Counter[str]())
    found = [f"{count} × {error}" for error, count in errors.items()]
    if not all(each.idle for each in rounds):
        found.append("Requests or pages were still held after a round.")
    for name in ("front", "engine"):
        sizes = [each.rss_mib[name] for each in rounds]
        growth = min(sizes[-3:]) - max(sizes[:WARM_UP_ROUNDS])  # a leak lifts even the troughs
        if growth > SLACK_MIB:
            found.append(f"The {name} grew by {growth:.1f} MiB after warming up.")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=12, help=f"after {WARM_UP_ROUNDS} warm-ups")
    args, overrides = parser.parse_known_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # often 1,024; the server inherits it
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, args.streams + 256), hard), hard))

    rng, rounds = random.Random(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(save_checkpoint(folder, "llama"), "infer.max_reqs=256", *overrides) as server,
    ):
        server.ready()
        print("round  seconds  finished  hung up  errors  cache held  front MiB  engine MiB")
        for number in range(1, WARM_UP_ROUNDS + args.rounds + 1):
            rounds.append(last := run_round(server, args.streams, rng))
            print(
                f"{number:5}  {last.seconds:7.1f}  {last.outcomes['finished']:8}  "
                f"{last.outcomes['hung up']:7}  {last.errors.total():6}  {last.held:10.2%}  "
                f"{last.rss_mib['front']:9.1f}  {last.rss_mib['engine']:10.1f}",
                flush=True,
            )
        found = faults(rounds)
        if "Traceback" in server.log:
            found.append(server.log)
    if found:
        sys.exit("\n".join(found))
    print("No error, no held page, and flat memory.")


if __name__ == "__main__":
    main()
