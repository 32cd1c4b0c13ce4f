"""Limits on HTTP connections: how many are open, their headers, and how long they may stall."""

import asyncio
import re
import resource
import socket
import ssl
from contextlib import suppress
from http import HTTPStatus
from itertools import islice
from typing import Any, Literal, NoReturn

import msgspec
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from chitu.server.errors import ErrorLog, describe_error
from chitu.utils.machine import tcp_progress

MAX_HEAD_BYTES = 32 * 1024  # the request line and the headers
MAX_HEADERS = 128
MAX_WAITING = 2048  # connections that are idle, or whose request has not arrived whole
MIN_BYTES_PER_SECOND = 8 * 1024  # of a body, on average

_MAX_PIPELINED = 16
_SPARE_FILES = 128  # for storage, children, and connections that are about to be turned away
# Java's client offers it with every request, and the parser would then skip the body.
_H2C = re.compile(rb"\r\nupgrade: *h2c\b", re.IGNORECASE)
_BURST = 32  # accepted at once
_TICKS = 10  # in a timeout


class ConnectionManager:
    """Accepts connections itself, since asyncio hides each until its TLS handshake is over.

    Timeouts count timer ticks, not wall time, so that a stall of the server fails no client.
    """

    def __init__(self, timeout: float, tls: ssl.SSLContext | None, error_log: ErrorLog) -> None:
        self.timeout, self.tls, self.error_log = timeout, tls, error_log
        self._max_open = max(_raise_file_limit() - _SPARE_FILES, _SPARE_FILES)
        self._open: set[HttpConnection] = set()
        self._waiting: dict[HttpConnection, None] = {}  # the longest silent first
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_full(self) -> bool:
        return len(self._open) > self._max_open

    async def accept(self, listener: socket.socket, **protocol_args: Any) -> NoReturn:
        """Closes the port when it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                    self._add(HttpConnection(self, accepted, **protocol_args))
                    for _ in range(_BURST):  # or each would wait for a turn of a busy loop
                        self._add(HttpConnection(self, listener.accept()[0], **protocol_args))
                except BlockingIOError:
                    pass
                except OSError:  # out of descriptors, until some are closed
                    for connection in list(islice(self._waiting, _BURST)):
                        connection.abort()
                    await asyncio.sleep(0.05)

    def update(self, connection: "HttpConnection", *, waiting: bool) -> None:
        self._waiting.pop(connection, None)
        if waiting and connection in self._open:
            self._waiting[connection] = None

    def discard(self, connection: "HttpConnection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def _add(self, connection: "HttpConnection") -> None:
        """Makes room by closing another that is only waiting, if need be."""
        self._open.add(connection)
        if self._waiting and (self.is_full or len(self._waiting) >= MAX_WAITING):
            next(iter(self._waiting)).abort()
        self.update(connection, waiting=True)
        self._timer = self._timer or self._schedule()

    def _schedule(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.timeout / _TICKS, self._tick)

    def _tick(self) -> None:
        for connection in list(self._open):
            connection.tick(self.timeout / _TICKS)
        self._timer = self._schedule() if self._open else None


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with timeouts and limits on the headers."""

    def __init__(
        self, manager: ConnectionManager, accepted: socket.socket, **protocol_args: Any
    ) -> None:
        super().__init__(**protocol_args)
        self._manager, self._socket = manager, accepted
        self.url = b""
        self._expects: Literal["head", "body"] | None = "head"
        self._time_left = manager.timeout  # seconds, for what it expects
        self._framing = 0  # bytes that have come since the last piece of a body
        self._acknowledged, self._unread_for = 0, 0.0
        self._opening = self.loop.create_task(self._open())

    def connection_lost(self, exc: Exception | None) -> None:
        self._manager.discard(self)
        if self.transport:
            super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._expects != "body":
            head, blank, rest = data.partition(b"\r\n\r\n")
            data = _H2C.sub(b"", head) + blank + rest
        self._framing += len(data)
        super().data_received(data)
        if not self._expects and self._is_idle:  # any byte cancels uvicorn's wait for the next
            self._expects, self._time_left, self.url = "head", self._manager.timeout, b""
        if self._expects and self._is_too_large(self._framing):
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The headers are too large.")
        self._update_manager()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expects, self._time_left = "head", self._manager.timeout

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._is_too_large(size):
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The headers are too large.")
        elif len(self.pipeline) >= _MAX_PIPELINED:
            self.abort()
        elif self._manager.is_full and self.url != b"/health":
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "The server has too many connections.")
        elif not self.transport.is_closing():
            super().on_headers_complete()
            self._expects, self._time_left, self._framing = "body", self._manager.timeout, 0

    def on_body(self, body: bytes) -> None:
        if self._expects == "body":
            super().on_body(body)
            extended = self._time_left + len(body) / MIN_BYTES_PER_SECOND
            self._time_left, self._framing = min(extended, self._manager.timeout), 0

    def on_message_complete(self) -> None:
        if self._expects == "body":
            super().on_message_complete()
            self._expects, self._framing = None, 0

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_manager()

    def tick(self, seconds: float) -> None:
        self._unread_for = self._unread_for + seconds if self._is_unread() else 0.0
        # Twice as long, since a slow reader shows only when it has emptied a whole TCP window.
        if self._unread_for > 2 * self._manager.timeout:
            self.abort()
        elif not (self.flow and self.flow.read_paused) and self._expects:
            self._time_left -= seconds
            if self._time_left < 0:
                reason = "The request did not arrive in time (serve.client_timeout)."
                self._refuse(HTTPStatus.REQUEST_TIMEOUT, reason)

    def abort(self) -> None:
        self._manager.discard(self)
        if self.transport:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # which fails the handshake

    @property
    def _is_idle(self) -> bool:
        return not self.cycle or self.cycle.response_complete

    async def _open(self) -> None:
        try:
            await self.loop.connect_accepted_socket(
                lambda: self, self._socket, ssl=self._manager.tls
            )
        except OSError:
            self._manager.discard(self)
            self._socket.close()

    def _is_unread(self) -> bool:
        """Whether the client has read nothing since the last call. Socket buffers hide a stall."""
        if not self.transport or (self._is_idle and not self.transport.get_write_buffer_size()):
            return False
        try:
            acknowledged, unsent = tcp_progress(self._socket)
        except OSError:  # it has just been closed
            return False
        earlier, self._acknowledged = self._acknowledged, acknowledged
        return bool(unsent and acknowledged == earlier)

    def _update_manager(self) -> None:
        self._manager.update(self, waiting=bool(self._expects) or self._is_idle)

    def _is_too_large(self, head_bytes: int) -> bool:
        return head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        """Sends the error, unless a response is under way or no request has begun, and closes."""
        begun = self.cycle and self.cycle.response_started
        can_answer = not begun if self._expects == "body" else self._is_idle and self.url
        if can_answer and not self.transport.is_closing():
            path = self.url.partition(b"?")[0].decode("latin-1")
            self._manager.error_log.record(path, status.value, reason)
            body = msgspec.json.encode(describe_error(HTTPException(status.value, reason))[1])
            self.transport.write(
                b"HTTP/1.1 %d %b\r\nconnection: close\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\n\r\n%b" % (status, status.phrase.encode(), len(body), body)
            )
            self.transport.close()
        else:
            self.abort()


def _raise_file_limit() -> int:
    """Up to the hard limit. The usual soft limit, 1,024, is less than the queue may hold."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # an unlimited one may be more than the kernel takes
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
