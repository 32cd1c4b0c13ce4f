"""The time between a signal and the server's end."""

from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from chitu.server import errors


class Drain:
    """After `begin`, answers new requests with 503, which tells a balancer more than no answer."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._running = 0
        self._on_empty: Callable[[], None] | None = None

    def begin(self, on_empty: Callable[[], None]) -> None:
        self._on_empty = on_empty
        self._check()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._on_empty and scope["path"] != "/metrics":  # operators watch the drain there
            error = HTTPException(503, "The server is shutting down.", {"Connection": "close"})
            await errors.response(Request(scope), error)(scope, receive, send)
            return
        self._running += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._running -= 1
            self._check()

    def _check(self) -> None:
        if self._on_empty and not self._running:
            self._on_empty()
