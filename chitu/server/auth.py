"""API keys: who gets in, and with what priority."""

import base64
import hashlib
import hmac
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from chitu.config.schema import ServeConfig
from chitu.server import errors
from chitu.server.incoming import read_body, replay

DEFAULT_PRIORITY = 1


class Auth:
    """Sets `request.state.priority`. It stands before the router, so no route can forget it."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._config = config
        self._keys = [(_digest(each.key.encode()), each.priority) for each in config.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        priority = None
        if self._keys and scope["path"] != "/health":
            try:
                priority = self._priority(*_header_keys(request))
                if priority is None and _may_hold_json(request):
                    body = await read_body(request, self._config.max_body_bytes)
                    priority, receive = self._priority(*_body_keys(body)), replay(body, receive)
                if priority is None and self._config.validate_api_key:
                    raise _unauthorized(scope["path"])
            except HTTPException as error:
                await errors.response(request, error)(scope, receive, send)
                return
        request.state.priority = DEFAULT_PRIORITY if priority is None else priority
        await self._app(scope, receive, send)

    def _priority(self, *offered: bytes) -> int | None:
        """Compares digests, and all of them, so that its time tells nothing about any key."""
        matches = [
            priority
            for digest in map(_digest, offered)
            for known, priority in self._keys
            if hmac.compare_digest(digest, known)
        ]
        return max(matches, default=None)


class _Keyed(msgspec.Struct):
    api_key: str


def _header_keys(request: Request) -> Iterator[bytes]:
    headers = request.headers
    if key := headers.get("x-api-key"):
        yield key.encode("latin-1")  # back to the bytes that were sent
    scheme, _, credentials = headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        yield credentials.strip()
    # A browser adds a remembered password even to what another site's page makes it post.
    forged = request.method != "GET" and headers.get("sec-fetch-site") == "cross-site"
    if scheme.lower() == b"basic" and not forged:
        with suppress(ValueError):
            yield base64.b64decode(credentials).partition(b":")[2]


def _may_hold_json(request: Request) -> bool:
    return not request.headers.get("content-type", "").lower().startswith("multipart/")


def _body_keys(body: bytes) -> Iterator[bytes]:
    with suppress(ValueError, RecursionError):  # the route says what is wrong with the body
        yield msgspec.json.decode(body, type=_Keyed).api_key.encode()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _unauthorized(path: str) -> HTTPException:
    # Basic makes a browser ask for the key, as a password, when it opens the chat page.
    challenge = 'Basic realm="chitu", charset="UTF-8"' if path == "/" else "Bearer"
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer <key>`."
    return HTTPException(401, message, {"WWW-Authenticate": challenge})
