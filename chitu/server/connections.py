"""Bounds what clients hold by connecting: descriptors, memory, and time while they stall."""

import asyncio
import re
import resource
import socket
import ssl
import struct
from contextlib import suppress
from http import HTTPStatus
from itertools import islice
from typing import Any, Literal, NoReturn

import msgspec
from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from chitu.server.errors import describe
from chitu.server.refusals import Refusals

MAX_HEAD_BYTES = 32 * 1024  # the request line and the headers
MAX_HEADERS = 128
MAX_WAITING = 2048  # connections that are idle, or whose request has not arrived whole
MIN_BYTES_PER_SECOND = 8 * 1024  # of a body, on average

_MAX_PIPELINED = 16
_SPARE_FILES = 128  # for storage, children, and connections that are about to be turned away
_TCP_INFO = struct.Struct("=120xQ16xI")  # Linux's tcpi_bytes_acked and tcpi_notsent_bytes
# Java's client offers it with every request, and the parser would then skip the body.
_H2C = re.compile(rb"\r\nupgrade: *h2c\b", re.IGNORECASE)
_BURST = 32  # accepted at once
_TICKS = 10  # in a timeout


class Connections:
    """Accepts them itself, where asyncio would hide each until its TLS handshake is over.

    It counts ticks and reads no clock, so its own pauses fail no client.
    """

    def __init__(self, timeout: float, tls: ssl.SSLContext | None, refusals: Refusals) -> None:
        self.timeout, self.tls, self.refusals = timeout, tls, refusals
        self._most = max(_raise_file_limit() - _SPARE_FILES, _SPARE_FILES)
        self._open: set[Connection] = set()
        self._waiting: dict[Connection, None] = {}  # the longest silent first
        self._timer: asyncio.TimerHandle | None = None

    @property
    def are_too_many(self) -> bool:
        return len(self._open) > self._most

    async def accept(self, listener: socket.socket, **for_uvicorn: Any) -> NoReturn:
        """Closes the port when it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                    self._add(Connection(self, accepted, **for_uvicorn))
                    for _ in range(_BURST):  # or each would wait for a turn of a busy loop
                        self._add(Connection(self, listener.accept()[0], **for_uvicorn))
                except BlockingIOError:
                    pass
                except OSError:  # out of descriptors, until some are closed
                    for connection in list(islice(self._waiting, _BURST)):
                        connection.abort()
                    await asyncio.sleep(0.05)

    def note(self, connection: "Connection", *, waiting: bool) -> None:
        self._waiting.pop(connection, None)
        if waiting and connection in self._open:
            self._waiting[connection] = None

    def discard(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self._waiting.pop(connection, None)

    def _add(self, connection: "Connection") -> None:
        """Makes room by closing another that is only waiting, if need be."""
        self._open.add(connection)
        if self._waiting and (self.are_too_many or len(self._waiting) >= MAX_WAITING):
            next(iter(self._waiting)).abort()
        self.note(connection, waiting=True)
        self._timer = self._timer or self._schedule()

    def _schedule(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.timeout / _TICKS, self._tick)

    def _tick(self) -> None:
        for connection in list(self._open):
            connection.tick(self.timeout / _TICKS)
        self._timer = self._schedule() if self._open else None


class Connection(HttpToolsProtocol):
    """uvicorn's, with limits."""

    def __init__(self, connections: Connections, accepted: socket.socket, **others: Any) -> None:
        super().__init__(**others)
        self._all, self._socket = connections, accepted
        self.url = b""
        self._expects: Literal["head", "body"] | None = "head"
        self._patience = connections.timeout  # seconds left for that to come
        self._framing = 0  # bytes that have come since the last piece of a body
        self._acknowledged, self._unread_for = 0, 0.0
        self._opening = self.loop.create_task(self._open())

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.discard(self)
        if self.transport:
            super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._expects != "body":
            head, blank, rest = data.partition(b"\r\n\r\n")
            data = _H2C.sub(b"", head) + blank + rest
        self._framing += len(data)
        super().data_received(data)
        if not self._expects and self._is_idle:  # any byte cancels uvicorn's wait for the next
            self._expects, self._patience, self.url = "head", self._all.timeout, b""
        if self._expects and self._is_too_large(self._framing):
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The headers are too large.")
        self._note_state()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expects, self._patience = "head", self._all.timeout

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._is_too_large(size):
            self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, "The headers are too large.")
        elif len(self.pipeline) >= _MAX_PIPELINED:
            self.abort()
        elif self._all.are_too_many and self.url != b"/health":
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, "The server has too many connections.")
        elif not self.transport.is_closing():
            super().on_headers_complete()
            self._expects, self._patience, self._framing = "body", self._all.timeout, 0

    def on_body(self, body: bytes) -> None:
        if self._expects == "body":
            super().on_body(body)
            earned = self._patience + len(body) / MIN_BYTES_PER_SECOND
            self._patience, self._framing = min(earned, self._all.timeout), 0

    def on_message_complete(self) -> None:
        if self._expects == "body":
            super().on_message_complete()
            self._expects, self._framing = None, 0

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_state()

    def tick(self, seconds: float) -> None:
        self._unread_for = self._unread_for + seconds if self._is_unread() else 0.0
        # Twice as long, since a slow reader shows only when it has emptied a whole TCP window.
        if self._unread_for > 2 * self._all.timeout:
            self.abort()
        elif not (self.flow and self.flow.read_paused) and self._expects:
            self._patience -= seconds
            if self._patience < 0:
                reason = "The request did not arrive in time (serve.client_timeout)."
                self._refuse(HTTPStatus.REQUEST_TIMEOUT, reason)

    def abort(self) -> None:
        self._all.discard(self)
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
            await self.loop.connect_accepted_socket(lambda: self, self._socket, ssl=self._all.tls)
        except OSError:
            self._all.discard(self)
            self._socket.close()

    def _is_unread(self) -> bool:
        """Since the last call. Only the kernel can tell: its buffers hide a stall for megabytes."""
        if not self.transport or (self._is_idle and not self.transport.get_write_buffer_size()):
            return False
        try:
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:  # it has just been closed
            return False
        earlier = self._acknowledged
        self._acknowledged, unsent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        return bool(unsent and self._acknowledged == earlier)

    def _note_state(self) -> None:
        self._all.note(self, waiting=bool(self._expects) or self._is_idle)

    def _is_too_large(self, head_bytes: int) -> bool:
        return head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        """Says why, unless that would break into another reply, or nothing has been asked."""
        begun = self.cycle and self.cycle.response_started
        can_answer = not begun if self._expects == "body" else self._is_idle and self.url
        if can_answer and not self.transport.is_closing():
            path = self.url.partition(b"?")[0].decode("latin-1")
            self._all.refusals.note(path, status.value, reason)
            body = msgspec.json.encode(describe(HTTPException(status.value, reason))[1])
            self.transport.write(
                b"HTTP/1.1 %d %b\r\nconnection: close\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\n\r\n%b" % (status, status.phrase.encode(), len(body), body)
            )
            self.transport.close()
        else:
            self.abort()


def _raise_file_limit() -> int:
    """To what the system allows. The usual soft limit, 1,024, is less than the queue may hold."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # an unlimited one may be more than the kernel takes
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
