"""The serverless worker: its config from environment variables, and its RunPod jobs.

RunPod's SDK and aiohttp are extras, so they are imported only where they are used.
"""

import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from chitu.compat.command_line import print_if_asked
from chitu.compat.flags import DEPLOYED_PORT, FLAGS, ON, positive
from chitu.compat.translation import Translation
from chitu.config.schema import Config
from chitu.errors import ChituError
from chitu.server.preflight import listen
from chitu.utils.processes import ChildProcess, stop_children
from chitu.utils.sockets import WILDCARDS, address

Json = dict[str, Any]

_SERVER_EXIT_SECONDS = 10.0
_FITNESS_MODULE = "runpod.serverless.modules.rp_fitness"
_FITNESS_SCRIPT = f"import asyncio, {_FITNESS_MODULE} as sdk; asyncio.run(sdk.run_fitness_checks())"


@dataclass(frozen=True)
class Deployment:
    config: Config
    replicas: int
    ports: list[int]  # for the sockets between the router and the replicas
    concurrency: int  # of serverless jobs
    notes: list[str]


def read_environment(environment: Mapping[str, str], args: Namespace) -> Deployment:
    """`args` is the command line, which wins."""
    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    result = Translation()
    result.values["serve.port"] = DEPLOYED_PORT
    for name, flag in FLAGS.items():
        if flag.variable and (text := environment.get(name.upper(), "").strip()):
            result.apply(name.upper(), str(text.lower() in ON) if flag.takes == "nothing" else text)
    result.update(args.translation)
    if "serve.api_keys" in result.values:  # with none, it stays on loopback unless HOST is set
        result.values.setdefault("serve.host", "0.0.0.0")
    if "models" not in result.values:
        raise ChituError("MODEL_NAME is not set: it takes a Hub id, a folder or a preset")

    replicas, ports = result.take("@replicas", positive) or 1, result.take("@ports", _ports) or []
    if replicas > 1:
        result.values["dp_config.enabled"] = True
        if balance := result.take("@balance", str):
            result.values["dp_config.router.load_balancer_algorithm"] = balance
    elif ports:
        result.notes["ADDITIONAL_PORTS go unused, as a lone engine opens none"] = None
    concurrency = result.take("@concurrency", positive) or 300
    build = partial(compose_config, args.overrides, args.config_dir, args.config_name)
    print_if_asked(args, config := result.compose(build))
    return Deployment(config, replicas, ports, concurrency, list(result.notes))


def _ports(words: list[str]) -> list[int]:
    if max(ports := list(map(positive, words)), default=0) > 65535:
        raise ValueError("a port is at most 65535")
    return ports


def split_sdk_options(argv: list[str]) -> tuple[list[str], list[str]]:
    """Splits a command line into chitu's arguments and those of RunPod's SDK."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    valued = ("rp_log_level", "rp_api_port", "rp_api_host", "rp_api_concurrency", "test_input")
    for name in valued:
        parser.add_argument(f"--{name}")
    for name in ("rp_serve_api", "rp_debugger"):
        parser.add_argument(f"--{name}", action="store_const", const="")
    theirs, ours = parser.parse_known_args(argv)
    found = {name: value for name, value in vars(theirs).items() if value is not None}
    return ours, [f"--{name}={value}" if value else f"--{name}" for name, value in found.items()]


def run_runpod(
    deployment: Deployment, sdk_argv: list[str], start_server: Callable[[Deployment], ChildProcess]
) -> None:
    """Takes jobs until the SDK returns. It needs the main thread, so the server is a child."""
    serve = deployment.config.serve
    if not find_spec("runpod"):
        raise ChituError(
            '--runpod needs RunPod\'s SDK: in the clone, run pip install -e ".[runpod]"'
        )
    if serve.ssl_certfile or not serve.port:
        raise ChituError("--runpod calls its own server, so that needs a fixed port, and no TLS")
    listen(serve.host, serve.port).close()  # or jobs would go to whatever else listens there
    sys.argv[1:] = sdk_argv  # where the SDK reads its options
    if _is_production(sdk_argv):
        _run_fitness_checks()
    server, stopping = start_server(deployment), threading.Event()

    def exit_with_server(error: str) -> None:
        if not stopping.is_set():
            os._exit(1 if error else 0)

    server.on_exit(exit_with_server)
    try:
        import runpod

        url = f"http://{address(WILDCARDS.get(serve.host, serve.host), serve.port)}"
        _wait_until_healthy(url)
        handler = _JobHandler(url, serve.api_keys[0].key if serve.api_keys else None)
        hosted = "--rp_serve_api" in sdk_argv or "RUNPOD_WEBHOOK_GET_JOB" in os.environ
        one_test_job = not hosted or any(each.startswith("--test_input") for each in sdk_argv)
        runpod.serverless.start(
            {
                # The SDK's --test_input does not read a stream.
                "handler": handler.collect if one_test_job else handler.stream,
                "concurrency_modifier": lambda _: deployment.concurrency,
                "return_aggregate_stream": True,
            }
        )
    finally:
        stopping.set()
        stop_children([server], _SERVER_EXIT_SECONDS)


def _is_production(sdk_argv: list[str]) -> bool:
    """Whether the SDK will take jobs from RunPod's queue. Only then does it check the machine."""
    local = any(each == "--rp_serve_api" or each.startswith("--test_input=") for each in sdk_argv)
    realtime = int(os.environ.get("RUNPOD_REALTIME_PORT", "0"))
    return "RUNPOD_WEBHOOK_GET_JOB" in os.environ and not (local or realtime)


def _run_fitness_checks() -> None:
    """They need free memory on every GPU and free disk, so they can't wait for the model to load.

    They have a process of their own, because the CUDA contexts that they open last as long as it.
    """
    if not find_spec(_FITNESS_MODULE):  # an older SDK has none
        return
    command = [sys.executable, "-P", "-c", _FITNESS_SCRIPT]
    if status := subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
        raise ChituError(f"RunPod's fitness checks failed with status {status}: see their log")
    os.environ.update(RUNPOD_SKIP_AUTO_SYSTEM_CHECKS="true", RUNPOD_SKIP_GPU_CHECK="true")


def _wait_until_healthy(url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while True:
        with suppress(OSError), direct.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.1)


class _HttpRequest(NamedTuple):
    route: str
    body: Json | None  # None is a GET


class _JobHandler:
    """Forwards each job to this worker's own HTTP server."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url, self._headers = url, {"Authorization": f"Bearer {key}"} if key else {}

    async def stream(self, job: Json) -> AsyncIterator[Json | str]:
        """A reply's JSON; or for a stream, each event as its text. An `error` fails the job."""
        import aiohttp

        try:
            route, body = _http_request(job.get("input"))
        except ValueError as error:
            yield {"error": str(error)}
            return
        async with (
            aiohttp.ClientSession(
                headers=self._headers, timeout=aiohttp.ClientTimeout()
            ) as session,
            session.request(
                "GET" if body is None else "POST",
                self._url + route,
                json=body,
                allow_redirects=False,
            ) as reply,
        ):
            if reply.content_type == "text/event-stream":
                pending = b""
                async for data in reply.content.iter_any():
                    *events, pending = (pending + data).split(b"\n\n")
                    for event in events:
                        yield f"{event.decode()}\n\n"
            elif reply.status != 200:
                yield {"error": f"{reply.status}: {await reply.text()}"}
            else:
                text = await reply.text()
                yield json.loads(text) if reply.content_type == "application/json" else text

    async def collect(self, job: Json) -> Json | list[Json | str]:
        parts = [part async for part in self.stream(job)]
        failures = (part for part in parts if isinstance(part, dict) and part.get("error"))
        return next(failures, parts)


def _http_request(job: Any) -> _HttpRequest:
    if not isinstance(job, dict):
        raise ValueError("A job's input must be an object.")
    if route := job.get("openai_route"):
        body = job.get("openai_input")
        if not (isinstance(route, str) and route.startswith("/") and isinstance(body, dict | None)):
            raise ValueError(
                "openai_route takes a path such as /v1/completions, and openai_input an object."
            )
        return _HttpRequest(route, None if route == "/v1/models" else body or {})
    if "messages" in job:
        return _HttpRequest("/v1/chat/completions", job)
    if "text" in job or "input_ids" in job:
        return _HttpRequest("/generate", job)
    raise ValueError("A job's input needs openai_route, messages, text or input_ids.")
