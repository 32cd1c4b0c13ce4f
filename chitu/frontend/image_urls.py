"""Reads an image's bytes from a data URL, or from a host that the operator lists."""

import socket
import threading
import time
from base64 import b64decode
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from chitu.config.schema import ServeConfig
from chitu.errors import ChituError

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 3


def read_url(url: str, serve: ServeConfig) -> bytes:
    """Raises ChituError, whose message goes on from the image's name."""
    data = _decode(url) if url[:5].lower() == "data:" else _fetch(url, serve)
    if len(data) > serve.max_image_bytes:
        raise ChituError(f"has over {serve.max_image_bytes} bytes (serve.max_image_bytes)")
    return data


def _decode(url: str) -> bytes:
    header, _, body = url.partition(",")
    with suppress(ValueError):
        if header.lower().endswith(";base64"):
            return b64decode("".join(unquote(body).split()), validate=True)
    raise ChituError("is not a valid data URL, which is data:image/png;base64, and then base64")


def _fetch(url: str, serve: ServeConfig) -> bytes:
    deadline = time.monotonic() + serve.image_timeout
    try:
        for hop in range(1 + _MAX_REDIRECTS):
            parts = urlsplit(url)
            _check_host(parts, serve.image_hosts, "redirects to" if hop else "is on")
            data, location = _get(parts, deadline, serve.max_image_bytes + 1)
            if location is None:
                return data
            url = urljoin(url, location)
    except (OSError, HTTPException, ValueError) as error:
        if time.monotonic() >= deadline:
            limit = f"{serve.image_timeout:g} s (serve.image_timeout)"
            raise ChituError(f"took over {limit} to fetch") from None
        raise ChituError(f"could not be fetched: {str(error)[:200]}") from None
    raise ChituError(f"redirects more than {_MAX_REDIRECTS} times")


def _check_host(parts: SplitResult, hosts: tuple[str, ...], relation: str) -> None:
    """An entry without a port stands for the scheme's own."""
    if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
        raise ChituError("needs a data URL, or an http or https URL without a user name")
    usual = _PORTS[parts.scheme]
    listed = (urlsplit(f"//{host}") for host in hosts)
    if (parts.hostname, parts.port or usual) not in ((e.hostname, e.port or usual) for e in listed):
        raise ChituError(
            f"{relation} {parts.netloc[:100]!r}, which serve.image_hosts does not list. "
            "Send it as a data URL"
        )


def _get(parts: SplitResult, deadline: float, most: int) -> tuple[bytes, str | None]:
    """The body's first bytes, or else where it redirects to."""
    kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    address = (parts.hostname or "", parts.port or _PORTS[parts.scheme])
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    with closing(kind(*address, timeout=max(deadline - time.monotonic(), 1e-3))) as connection:
        connection.connect()
        # A socket's timeout is for each read, and so would not stop a host that trickles.
        timer = threading.Timer(deadline - time.monotonic(), _cut_off, [connection.sock])
        timer.start()
        try:
            path = quote(target, safe="%/?:@!$&'()*+,;=[]")
            connection.request("GET", path, headers={"User-Agent": "chitu", "Accept": "image/*"})
            with connection.getresponse() as response:
                if response.status in _REDIRECTS and (location := response.getheader("Location")):
                    return b"", location
                if response.status != 200:
                    raise HTTPException(f"its host answered with status {response.status}")
                data = response.read(most)
        finally:
            timer.cancel()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return data, None


def _cut_off(connected: socket.socket) -> None:
    with suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
