"""Runs the server. It listens while the model loads, and stops on a signal or an engine failure."""

import asyncio
import gc
import json
import logging
import signal
import socket
import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, contextmanager

import uvicorn
import uvloop
from fastapi import FastAPI
from starlette.types import ASGIApp

from chitu.config.schema import ServeConfig
from chitu.frontend.adapters import ModelSpec
from chitu.frontend.backend import Backend
from chitu.frontend.models import ServedModels
from chitu.protocol.messages import Task
from chitu.server.app import create_app
from chitu.server.batches.worker import BatchSubmitter, BatchWorker, batch_identity
from chitu.server.connections import ConnectionManager
from chitu.server.errors import ErrorLog
from chitu.server.metrics import ServerMetrics, run_prometheus
from chitu.server.middleware import DrainMiddleware, add_middleware
from chitu.server.preflight import local_url, tls_context

logger = logging.getLogger(__name__)

# How long the server outlives a failed engine, so that streams get their error and probes a 503.
_LINGER_SECONDS = 2.0
_EXAMPLES: dict[Task, tuple[str, dict[str, object]]] = {
    "generate": (
        "chat/completions",
        {"messages": [{"role": "user", "content": "Who are you?"}], "max_tokens": 64},
    ),
    "embed": ("embeddings", {"input": "A text to embed."}),
    "score": ("rerank", {"query": "Which can fly?", "documents": ["A dog.", "A bird."]}),
}


# It gives one for each model. It is called on the loop, and may add routes.
OpenBackends = Callable[[FastAPI], Sequence[Backend]]


def run(specs: Sequence[ModelSpec], listener: socket.socket, open_backends: OpenBackends) -> None:
    """Returns after a signal. Raises ChituError if an engine can't start, dies or hangs."""
    uvloop.run(_serve(specs, listener, open_backends))


async def _serve(
    specs: Sequence[ModelSpec], listener: socket.socket, open_backends: OpenBackends
) -> None:
    loop, config = asyncio.get_running_loop(), specs[0].config
    app = create_app(config)
    drain = DrainMiddleware(app)
    error_log = app.state.error_log
    http = _HttpServer(
        add_middleware(drain, config.serve, error_log), config.serve, listener, error_log
    )
    url = local_url(listener, tls=http.has_tls)
    stopping = threading.Event()
    engine_task = asyncio.create_task(_run_engines(app, specs, open_backends(app), url, stopping))
    engine_task.add_done_callback(lambda _: http.stop(wait=False))

    def on_drained() -> None:
        http.stop(wait=True)  # for replies that are still in a connection's buffer
        if http.has_tls:  # closing waits 30 s for a TLS close_notify that idle clients never send
            loop.call_later(_LINGER_SECONDS, engine_task.cancel)

    def on_signal() -> None:
        """The first lets running requests finish, and the second ends them."""
        if stopping.is_set():
            engine_task.cancel()
            return
        stopping.set()
        seconds = config.serve.drain_timeout
        logger.info("Stopping: running requests get %g s. A second Ctrl-C ends them.", seconds)
        loop.call_later(seconds, engine_task.cancel)
        drain.begin(on_drained)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal)
    await http.serve(sockets=[])
    if engine_task.done() and not engine_task.cancelled():
        engine_task.result()


async def _run_engines(
    app: FastAPI,
    specs: Sequence[ModelSpec],
    backends: Sequence[Backend],
    url: str,
    stopping: threading.Event,
) -> None:
    """Connects the app to the engines, and runs until it is cancelled or one of them fails."""
    config = specs[0].config
    app.state.models = models = await ServedModels.connect(specs, backends)
    for spec, backend in zip(specs, backends, strict=True):
        backend.max_queue = spec.config.serve.max_queue
    worker = BatchWorker(app.state.storage, BatchSubmitter(app, models, config), stopping)
    worker.start(*batch_identity(specs))
    gc.freeze()  # or each full collection walks all that was loaded, and stalls every stream
    logger.info("Serving %s at %s", ", ".join(each.name for each in models.listed()), url)
    tasks = dict.fromkeys(client.ready.task for client in models.clients)
    examples = "\n".join(_curl_example(url, config.serve, task) for task in tasks)
    print(f"\nTry it:\n\n{examples}\n", flush=True)
    app.state.metrics = ServerMetrics(models.clients, app.state.error_log)
    with run_prometheus(config, url), closing(models):
        await models.failed()
        stopping.set()
        await asyncio.sleep(_LINGER_SECONDS)
    models.check_alive()


def _curl_example(url: str, config: ServeConfig, task: Task) -> str:
    route, body = _EXAMPLES[task]
    headers = "-H 'Content-Type: application/json'"
    if config.requires_key:
        headers += ' -H "Authorization: Bearer $API_KEY"'
    return f"curl {url}/v1/{route} {headers} -d '{json.dumps(body)}'"


class _HttpServer(uvicorn.Server):
    """Sleeps until told to stop. uvicorn's own main loop wakes ten times a second to ask."""

    def __init__(
        self, app: ASGIApp, config: ServeConfig, listener: socket.socket, error_log: ErrorLog
    ) -> None:
        self._listener = listener
        self._connections = ConnectionManager(config.client_timeout, tls_context(config), error_log)
        self.has_tls = self._connections.tls is not None
        logging.getLogger("uvicorn").handlers = logging.getLogger("chitu").handlers  # one format
        super().__init__(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level=config.log_level_http,
                access_log=config.log_level_http in ("debug", "info"),
                proxy_headers=False,
                timeout_keep_alive=75,  # longer than clients' timeouts, so that they close first
            )
        )
        self.stopping = asyncio.Event()

    def stop(self, *, wait: bool) -> None:
        """Closes the port, and may `wait` for open connections."""
        self.force_exit |= not wait
        self.stopping.set()

    async def main_loop(self) -> None:
        shared = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        accepting = asyncio.create_task(self._connections.accept(self._listener, **shared))
        await self.stopping.wait()
        accepting.cancel()

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # `_serve` handles them
