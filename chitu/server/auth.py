"""API keys: who gets in, as whom, and with what priority."""

import base64
import hashlib
import hmac
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from chitu.config.schema import ApiKey, ServeConfig
from chitu.frontend.errors import EngineError
from chitu.protocol.messages import ANONYMOUS
from chitu.server import errors
from chitu.server.bodies import OWNER_BYTES, Bodies

DEFAULT_PRIORITY = 1
STRANGERS_BYTES = 128 * 2**20  # of bodies that are read only to look for a key


def owner_of(key: str) -> str:
    """What stands for a key in stored records and in page keys. The key can't be read from it."""
    return hashlib.sha256(b"chitu owner\0" + key.encode()).hexdigest()


class Auth:
    """Sets `request.state.owner` and `.priority`, before the router, so no route can forget to."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._config = config
        self._keys = [(_digest(each.key.encode()), each) for each in config.api_keys]
        # Apart from the routes' own, so that strangers take nothing from those with keys.
        self._bodies = Bodies(
            config.max_body_bytes, STRANGERS_BYTES if config.requires_key else OWNER_BYTES
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with ExitStack() as stack:
            try:
                key = await self._key(request, stack) if self._keys else None
            except (HTTPException, EngineError) as error:
                await errors.response(request, error)(scope, receive, send)
                return
            request.state.owner = owner_of(key.key) if key else ANONYMOUS
            request.state.priority = key.priority if key else DEFAULT_PRIORITY
            await self._app(scope, receive, send)

    async def _key(self, request: Request, stack: ExitStack) -> ApiKey | None:
        if (path := request.scope["path"]) == "/health":
            return None
        key = self._known(*_header_keys(request))
        if key is None and _may_hold_json(request):
            request.state.body = body = await self._bodies.receive(request, ANONYMOUS)
            stack.callback(body.close)
            async with body.whole() as data:
                key = self._known(*_body_keys(data))
        if key is None and self._config.requires_key:
            raise _unauthorized(path)
        return key

    def _known(self, *offered: bytes) -> ApiKey | None:
        """Compares digests, and all of them, so that its time tells nothing about any key."""
        matches = [
            key
            for digest in map(_digest, offered)
            for known, key in self._keys
            if hmac.compare_digest(digest, known)
        ]
        return max(matches, key=lambda key: key.priority, default=None)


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
