"""A RunPod serverless handler, which passes each job on to this worker's HTTP server."""

import json
from argparse import Namespace
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import aiohttp
import runpod

from chitu.compat.flags import DEPLOYED_PORT, FLAGS, ON, positive
from chitu.compat.translation import Translation
from chitu.config.command_line import print_if_asked
from chitu.config.schema import Config
from chitu.errors import ChituError

# MERGED chitu.cluster.serverless
# A RunPod serverless handler, which passes each job on to this worker's HTTP server.

Json = dict[str, Any]


class Call(NamedTuple):
    route: str
    body: Json | None  # None is a GET


class Handler:
    def __init__(self, url: str, key: str | None) -> None:
        self._url, self._headers = url, {"Authorization": f"Bearer {key}"} if key else {}

    async def stream(self, job: Json) -> AsyncIterator[Json | str]:
        """A reply's JSON; or for a stream, each event as its text. An `error` fails the job."""
        try:
            route, body = _call(job.get("input"))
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

    async def whole(self, job: Json) -> Json | list[Json | str]:
        parts = [part async for part in self.stream(job)]
        failures = (part for part in parts if isinstance(part, dict) and part.get("error"))
        return next(failures, parts)


def take_jobs(handler: Handler, concurrency: int, *, one_test_job: bool) -> None:
    """The SDK's --test_input does not read a stream, so that gets the parts joined."""
    settings = {"concurrency_modifier": lambda _: concurrency, "return_aggregate_stream": True}
    runpod.serverless.start(
        {"handler": handler.whole if one_test_job else handler.stream} | settings
    )


def _call(job: Any) -> Call:
    if not isinstance(job, dict):
        raise ValueError("A job's input must be an object.")
    if route := job.get("openai_route"):
        body = job.get("openai_input")
        if not (isinstance(route, str) and route.startswith("/") and isinstance(body, dict | None)):
            raise ValueError(
                "openai_route takes a path such as /v1/completions, and openai_input an object."
            )
        return Call(route, None if route == "/v1/models" else body or {})
    if "messages" in job:
        return Call("/v1/chat/completions", job)
    if "text" in job or "input_ids" in job:
        return Call("/generate", job)
    raise ValueError("A job's input needs openai_route, messages, text or input_ids.")


# MERGED chitu.cluster.environment
# From a worker's environment to its config.


@dataclass(frozen=True)
class Deployment:
    config: Config
    replicas: int
    ports: list[int]  # for the links to them
    concurrency: int  # of serverless jobs
    notes: list[str]


def read_environment(environment: Mapping[str, str], given: Namespace) -> Deployment:
    """`given` is the command line, which wins."""
    from chitu.config.compose import compose_config  # after --help, which need not wait for Hydra

    result = Translation()
    result.values["serve.port"] = DEPLOYED_PORT
    for name, flag in FLAGS.items():
        if flag.variable and (text := environment.get(name.upper(), "").strip()):
            result.apply(name.upper(), str(text.lower() in ON) if flag.takes == "nothing" else text)
    result.update(given.translation)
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
    build = partial(compose_config, given.overrides, given.config_dir, given.config_name)
    print_if_asked(given, config := result.compose(build))
    return Deployment(config, replicas, ports, concurrency, list(result.notes))


def _ports(words: list[str]) -> list[int]:
    if max(ports := list(map(positive, words)), default=0) > 65535:
        raise ValueError("a port is at most 65535")
    return ports
