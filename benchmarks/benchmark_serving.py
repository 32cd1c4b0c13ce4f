"""Measures servers that speak OpenAI's API, one after another. Exits with 1 if a request fails."""

import asyncio
import os
import resource
import sys
import time
from argparse import Namespace
from itertools import islice
from pathlib import Path

import msgspec
import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from chitu.errors import ChituError
from chitu.utils.processes import run_command
from harness import display, results
from harness.load import at_rate, by_users
from harness.options import parse_options, workload_of
from harness.results import Point, Series
from harness.timing import Timing, time_request
from harness.wire import Endpoint
from harness.workload import Requests

REQUESTS_A_USER, SECONDS_AT_A_RATE = 10, 30


async def first_model(endpoint: Endpoint, timeout: float) -> str:
    where = f"{endpoint.url}/models"
    try:
        reply = await asyncio.wait_for(endpoint.exchange("models"), timeout)
    except OSError as error:
        raise ChituError(f"cannot reach {where}: {str(error) or 'timed out'}") from None
    if reply.status != 200:
        raise ChituError(f"{where} answered {reply.refusal}")
    try:
        return str(msgspec.json.decode(reply.body)["data"][0]["id"])
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        raise ChituError(f"{where} lists no model; name one with --model") from None


async def measure(
    series: Series,
    endpoint: Endpoint,
    requests: Requests,
    options: Namespace,
    users: int | None,
    rate: float | None,
) -> Point:
    usual = max(round(SECONDS_AT_A_RATE * rate), 10) if rate else REQUESTS_A_USER * (users or 1)
    count = options.requests or usual
    warmups = (users or 1) if options.warmups is None else options.warmups
    # Made beforehand, so that the client has little to do while it measures.
    timed, untimed = (list(islice(requests.bodies(series.model), n)) for n in (count, warmups))
    bodies = iter(untimed + timed)
    outcomes: list[Timing | str] = []
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=(console := Console(stderr=True)),
        refresh_per_second=2,
        transient=True,
        disable=not console.is_terminal,
    )
    bar, failed = progress.add_task("warming up", total=warmups), 0

    async def send() -> None:
        nonlocal failed
        outcome = await time_request(endpoint, requests.route, next(bodies), options.timeout)
        outcomes.append(outcome)
        failed += isinstance(outcome, str)
        progress.update(bar, advance=1, description=f"{failed} failed" if failed else None)

    with progress:
        await by_users(send, warmups, users or 1)
        progress.reset(bar, total=count, description="measuring")
        outcomes, failed, began = [], 0, time.perf_counter()
        if rate:
            await at_rate(send, count, rate, options.seed)
        else:
            await by_users(send, count, users or 1)
        seconds = time.perf_counter() - began
    return results.summarise(outcomes, seconds, users, rate)


async def sweep(options: Namespace, earlier: list[Series]) -> list[Series]:
    endpoints = list(map(Endpoint, options.url, options.api_key))
    requests = Requests(workload_of(options))
    servers = [
        Series(
            name=name or endpoint.url,
            url=endpoint.url,
            model=model or await first_model(endpoint, options.timeout),
            devices=devices,
            workload=requests.workload,
            points=[],
        )
        for endpoint, name, model, devices in zip(
            endpoints, options.name, options.model, options.devices, strict=True
        )
    ]
    loads: list[tuple[int | None, float | None]] = [(n, None) for n in options.concurrency]
    if options.rate:
        loads = [(None, rate) for rate in options.rate]
    for series, endpoint in zip(servers, endpoints, strict=True):
        for users, rate in loads:
            series.points.append(await measure(series, endpoint, requests, options, users, rate))
            print(display.describe(series.name, series.points[-1]), flush=True)
            if options.json:  # so that Ctrl-C loses only the load in hand
                results.save(earlier + servers, options.json)
    return servers


def check_writable(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ChituError(f"cannot write {path}: it must be a file in a folder that you can write")


def main(argv: list[str]) -> None:
    options = parse_options(argv, __doc__)
    for path in filter(None, (options.json, options.plot)):
        check_writable(path)
    if options.plot:
        display.check_plot(options.plot)
    earlier = [series for path in options.load for series in results.load(path)]
    for series in earlier:
        for point in series.points:
            print(display.describe(series.name, point))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each request is a connection
    measured = uvloop.run(sweep(options, earlier)) if options.url else []
    servers = earlier + measured
    if any(series.workload != servers[0].workload for series in servers):
        print("warning: these servers were measured on different workloads", file=sys.stderr)
    if options.json:
        results.save(servers, options.json)
    if options.plot:
        display.plot(servers, options.plot)
    if failed := sum(point.failed for series in measured for point in series.points):
        raise ChituError(f"{failed} of the requests failed")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
