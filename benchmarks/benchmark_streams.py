"""Rounds of concurrent streams on a tiny random model, of which a third disconnect. With --minutes,
a soak: rounds of requests of every kind. With models=NAME, on that model.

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
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from harness.options import count, positive
from harness.traffic import CACHE_TOKENS, Traffic
from harness.wire import Endpoint

sys.path.append(str(Path(__file__).resolve().parents[1] / "test"))
try:
    import psutil

    from support.server import PATIENCE, Server, wait_until
except ModuleNotFoundError as error:
    sys.exit(f"error: this needs {error.name}, of the test extra: run script/setup.sh test")

MAX_TOKENS = 64
WARM_UP_ROUNDS = 3  # the cache's pages and the allocators' arenas are touched only when first used
SLACK_MIB = 8  # allocators wander by a few; a leak of 1 KB a request exceeds it in ten rounds
SOAK_ROUNDS = 15  # of which the first third warm up
GOOD = ("finished", "hung up", "refused")


class Round(NamedTuple):
    seconds: float
    outcomes: Counter[str]  # one of GOOD, or an error's text
    idle: bool
    held: float  # share of the cache
    rss_mib: dict[str, float]

    @property
    def errors(self) -> Counter[str]:
        return Counter({k: n for k, n in self.outcomes.items() if k not in GOOD})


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
    """Half of those that disconnect do so at once, while queued, and half in mid-stream."""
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


def bursts(server: Server, streams: int, rounds: int) -> Iterator[Counter[str]]:
    rng = random.Random(0)
    for _ in range(WARM_UP_ROUNDS + rounds):
        yield asyncio.run(swarm(server.port, streams, rng))


def soak(server: Server, users: int, minutes: float) -> Iterator[Counter[str]]:
    """A short one runs over, until it has rounds enough to judge memory by."""
    traffic = Traffic(Endpoint(server.url), random.Random(0), PATIENCE)
    end = time.monotonic() + 60 * minutes
    for number in range(SOAK_ROUNDS):
        if number < 2 * WARM_UP_ROUNDS or time.monotonic() < end:
            yield asyncio.run(traffic.run(users, 60 * minutes / SOAK_ROUNDS))


def own_mib(process: psutil.Process) -> float:
    """Without the pages of libraries, whose eviction would hide a leak."""
    memory = process.memory_info()
    return float(memory.rss - memory.shared) / 2**20


def settle(server: Server, seconds: float, outcomes: Counter[str]) -> Round:
    if server.process.poll() is not None or server.health() != 200:
        sys.exit(f"{server.log}\nThe server has failed.")
    with suppress(AssertionError):  # the last hang-ups may still be on their way
        wait_until(server.is_idle)
    front = psutil.Process(server.process.pid)
    rss = {"front": own_mib(front), "engine": 0.0, "checker": 0.0}
    for child in front.children(recursive=True):  # the ranks, and what checks grammars
        with suppress(psutil.Error):
            name = "engine" if "chitu.engine" in child.cmdline() else "checker"
            rss[name] += own_mib(child)
    return Round(seconds, outcomes, server.is_idle(), server.metric("kv_cache_usage_ratio"), rss)


def watch(server: Server, traffic: Iterator[Counter[str]]) -> list[Round]:
    print("round  seconds  finished  hung up  refused  errors  cache held", end="")
    print("  front MiB  engine MiB  checker MiB")
    rounds, began = [], time.perf_counter()
    for number, outcomes in enumerate(traffic, 1):
        rounds.append(last := settle(server, time.perf_counter() - began, outcomes))
        print(
            f"{number:5}  {last.seconds:7.1f}  {outcomes['finished']:8}  {outcomes['hung up']:7}  "
            f"{outcomes['refused']:7}  {last.errors.total():6}  {last.held:10.2%}  "
            + "  ".join(f"{mib:{len(name) + 4}.1f}" for name, mib in last.rss_mib.items()),
            flush=True,
        )
        began = time.perf_counter()
    totals = ("prompt_tokens", "cached_tokens", "generated_tokens", "total_task_evictions")
    counts = [server.metric(f"{name}_total") for name in totals]
    print("{:.0f} tokens in, {:.0f} cached, {:.0f} out; {:.0f} preemptions".format(*counts))
    return rounds


def faults(rounds: list[Round], warm_ups: int) -> list[str]:
    errors = sum((each.errors for each in rounds), Counter[str]())
    found = [f"{count} × {error}" for error, count in errors.items()]
    if not all(each.idle for each in rounds):
        found.append("Requests or pages were still held after a round.")
    for name in rounds[0].rss_mib:
        sizes = [each.rss_mib[name] for each in rounds]
        growth = min(sizes[-3:]) - max(sizes[:warm_ups])  # a leak lifts even the troughs
        if growth > SLACK_MIB:
            found.append(f"The {name} grew by {growth:.1f} MiB after warming up.")
    return found


def tiny_model(folder: str, context: int) -> Path:
    from support.checkpoints import save_checkpoint  # slow, as it imports transformers

    return save_checkpoint(folder, "llama", max_position_embeddings=context)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=count, help="at once (default: 1000, or 12 in a soak)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rounds", type=count, default=12, help=f"after {WARM_UP_ROUNDS} warm-ups")
    add("--minutes", type=positive, help="soak for this long")
    args, overrides = parser.parse_known_args()
    streams = args.streams or (12 if args.minutes else 1000)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # often 1,024; the server inherits it
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, streams + 256), hard), hard))

    context, settings = 256, ["infer.max_reqs=256"]
    if args.minutes:  # a small cache that is handed out boldly, so that requests are preempted
        context = CACHE_TOKENS
        settings = [f"infer.max_total_tokens={context}", "scheduler.conservativeness=0"]
    names_a_model = any(each.startswith(("models=", "models.ckpt_dir=")) for each in overrides)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(
            None if names_a_model else tiny_model(folder, context),
            "models=auto",
            *settings,
            *overrides,
        ) as server,
    ):
        server.ready()
        if args.minutes:
            rounds = watch(server, soak(server, streams, args.minutes))
            found = faults(rounds, max(len(rounds) // 3, WARM_UP_ROUNDS))
        else:
            found = faults(watch(server, bursts(server, streams, args.rounds)), WARM_UP_ROUNDS)
        if "Traceback" in server.log:
            found.append(server.log)
    if found:
        sys.exit("\n".join(found))
    print("No error, no held page, and flat memory.")


if __name__ == "__main__":
    main()
