"""An HTTP exchange that notes when each part arrives, and does little else: an SDK would take
more of the CPU than the server does."""

import asyncio
import ssl
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlsplit

import httptools
import msgspec

from chitu.errors import ChituError


class Reply(asyncio.Protocol):
    def __init__(self) -> None:
        self.sent, self.status = time.perf_counter(), 0
        self.parts: list[tuple[float, bytes]] = []  # of the body, by when they arrived
        self.fault: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._parser = httptools.HttpResponseParser(self)

    @property
    def body(self) -> bytes:
        return b"".join(data for _, data in self.parts)

    @property
    def refusal(self) -> str:
        """The status, and the server's own words."""
        try:
            words = str(msgspec.json.decode(self.body)["error"]["message"])
        except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
            words = self.body.decode(errors="replace")
        return f"HTTP {self.status}: {' '.join(words.split())[:200]}"

    def events(self) -> Iterator[tuple[float, bytes]]:
        """The data of each server-sent event, and the seconds from sending until it was whole."""
        rest = b""
        for at, data in self.parts:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    yield at - self.sent, line[5:].strip()

    def data_received(self, data: bytes) -> None:
        self._now = time.perf_counter()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._end(ConnectionError(f"the reply is not HTTP: {error}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(exc or (None if self.status else ConnectionError("closed with no reply")))

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self.parts.append((self._now, body))

    def on_message_complete(self) -> None:
        self._end(None)

    def _end(self, error: Exception | None) -> None:
        if not self.fault.done():
            self.fault.set_result(error)


class Endpoint:
    """A server's address, with or without /v1. Each exchange has a connection of its own."""

    def __init__(self, url: str, key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError as error:
            raise ChituError(f"{url} is not a URL: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ChituError(f"{url} is not of the form http://HOST:PORT or https://HOST")
        if parts.username or parts.query:
            raise ChituError("a URL takes no user, password or query here; give a key as --api-key")
        self._host = parts.hostname
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        base = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = quote(base if "/v1/" in f"{base}/" else f"{base}/v1", safe="/%:")
        self.url = f"{parts.scheme}://{parts.netloc}{self._base}"
        self._headers = f"Host: {parts.netloc}\r\nConnection: close\r\n"
        if key:
            self._headers += f"Authorization: Bearer {key.strip()}\r\n"

    async def exchange(self, route: str, fields: dict[str, Any] | None = None) -> Reply:
        """A POST if there are fields. Cancelling it hangs up. It may raise OSError."""
        head = f"{'POST' if fields else 'GET'} {self._base}/{route} HTTP/1.1\r\n{self._headers}"
        body = msgspec.json.encode(fields) if fields else b""
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        reply = Reply()  # its clock runs from here, as a busy server may be slow to accept
        transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: reply, self._host, self._port, ssl=self._tls
        )
        try:
            transport.write(head.encode() + body)
            if fault := await reply.fault:
                raise fault
        finally:
            transport.abort()
        return reply
