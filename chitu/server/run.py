"""The server's life: it listens while the model loads, and ends on a signal or with its engine."""

import asyncio
import gc
import json
import logging
import signal
import socket
from collections.abc import Generator
from contextlib import closing, contextmanager

import uvicorn
import uvloop
from fastapi import FastAPI

from chitu.client.client import Client
from chitu.client.process import EngineProcess
from chitu.config.schema import Config
from chitu.server.address import BACKLOG, local_url
from chitu.server.app import create_app

logger = logging.getLogger(__name__)

# How long the server outlives a failed engine, so that streams get their error and probes a 503.
_LINGER_SECONDS = 2.0


def run(config: Config, listener: socket.socket, process: EngineProcess) -> None:
    """Returns after a signal. Raises ChituError if the engine can't start, dies or hangs."""
    uvloop.run(_serve(config, listener, process))


async def _serve(config: Config, listener: socket.socket, process: EngineProcess) -> None:
    app = create_app()
    http = _HttpServer(app)
    model = asyncio.create_task(_provide_model(app, config, process, local_url(listener)))
    model.add_done_callback(lambda _: http.stop(wait=False))

    def on_signal() -> None:
        """The first lets running requests finish, and the second ends them."""
        if http.stopping.is_set():
            model.cancel()
        else:
            logger.info("Stopping once running requests finish. A second Ctrl-C ends them.")
            http.stop(wait=True)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await http.serve([listener])
    if model.done() and not model.cancelled():
        model.result()


async def _provide_model(app: FastAPI, config: Config, process: EngineProcess, url: str) -> None:
    """Gives the app its client, and lasts until it is cancelled or the engine fails."""
    app.state.client = client = await Client.connect(config, process)
    gc.freeze()  # or each full collection walks all that was loaded, and stalls every stream
    logger.info("Serving %s at %s", client.model, url)
    print(f"\nTry it:\n\n{_example(url)}\n", flush=True)
    with closing(client.engine):
        await client.engine.failed.wait()
    await asyncio.sleep(_LINGER_SECONDS)
    client.engine.check_alive()


def _example(url: str) -> str:
    body = {"messages": [{"role": "user", "content": "Who are you?"}], "max_tokens": 64}
    header = "Content-Type: application/json"
    return f"curl {url}/v1/chat/completions -H '{header}' -d '{json.dumps(body)}'"


class _HttpServer(uvicorn.Server):
    """Sleeps until told to stop. uvicorn's own main loop wakes ten times a second to ask."""

    def __init__(self, app: FastAPI) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http="httptools",
                ws="none",
                lifespan="off",
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                backlog=BACKLOG,
                timeout_keep_alive=75,  # beyond clients' own, so that they are the ones to close
            )
        )
        self.stopping = asyncio.Event()

    def stop(self, *, wait: bool) -> None:
        """Closes the port, and may `wait` for open connections."""
        self.force_exit = not wait
        self.stopping.set()

    async def main_loop(self) -> None:
        await self.stopping.wait()

    @contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # `_serve` handles them
