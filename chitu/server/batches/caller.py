"""Sends a batch's lines to our own routes, so that a line can do all that a request can."""

import asyncio
from concurrent.futures import Future
from contextlib import suppress

from starlette.types import ASGIApp, Message

from chitu.config.schema import Config
from chitu.frontend.backend import Backend
from chitu.server.auth import DEFAULT_PRIORITY
from chitu.server.batches.journal import Result
from chitu.server.batches.lines import Line
from chitu.server.errors import RETRY_SECONDS
from chitu.server.incoming import replay
from chitu.server.request_ids import new_request_id


class Caller:
    """Lines rank below every key and leave a quarter of the places free, so people don't wait."""

    def __init__(self, app: ASGIApp, engine: Backend, config: Config) -> None:
        self.concurrency = max(1, engine.slots * 3 // 4)
        self.max_body_bytes = config.serve.max_body_bytes
        priorities = [DEFAULT_PRIORITY, *(key.priority for key in config.serve.api_keys)]
        self._priority = min(priorities) - 1
        self._app = app
        self._engine = engine
        self._loop = asyncio.get_running_loop()

    def start(self, line: Line, owner: str) -> Future[Result]:
        """May be called from any thread. Cancelling the future aborts the request."""
        return asyncio.run_coroutine_threadsafe(self.run(line, owner), self._loop)

    async def run(self, line: Line, owner: str) -> Result:
        if line.fault:
            return line.unanswered("invalid_line", line.fault)
        request_id = new_request_id()
        while True:
            status, body = await self._post(line.url, line.body, request_id, owner)
            if status != 200 and self._engine.failure:
                self._engine.check_alive()  # no fault of the line's: the next server will run it
            if status not in (429, 503):  # a router's workers may come back
                return line.answered(status, request_id, body)
            await asyncio.sleep(RETRY_SECONDS)

    async def _post(self, path: str, body: bytes, request_id: str, owner: str) -> tuple[int, bytes]:
        scope = {
            "type": "http",
            "method": "POST",
            "path": path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
            "state": {"priority": self._priority, "request_id": request_id, "owner": owner},
        }
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        with suppress(Exception):  # the app raises only after it has logged it and sent a 500
            await self._app(scope, replay(body, then=self._loop.create_future), send)
        start, *parts = sent
        return start["status"], b"".join(part["body"] for part in parts)
