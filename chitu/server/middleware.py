"""ASGI middleware: request ids, the error log, origin checks, API keys, and draining."""

import base64
import hashlib
import hmac
import re
import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chitu.config.schema import ApiKey, ServeConfig
from chitu.frontend.errors import EngineError
from chitu.protocol.messages import ANONYMOUS
from chitu.server.body import OWNER_BYTES, BodyPool
from chitu.server.chat_page import is_page_request
from chitu.server.errors import ErrorLog, error_response

DEFAULT_PRIORITY = 1
_UNAUTHENTICATED_BYTES = 128 * 2**20  # of bodies that are read only to look for a key

_REQUEST_ID_HEADER = "x-request-id"
_VALID_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_PRIVATE_SUFFIXES = (".localhost", ".internal")
# Not errors: a probe learns that the model is loading, or Claude Code that a server is there.
_EXPECTED_ERRORS = {("/health", 503), ("/metrics", 503), ("/load_status", 503), ("/api/hello", 401)}


def add_middleware(app: ASGIApp, config: ServeConfig, error_log: ErrorLog) -> ASGIApp:
    """Wraps the app for the network, innermost layer first. A batch's requests skip all of it.

    Add only pure ASGI middleware: Starlette's BaseHTTPMiddleware hides disconnects.
    """
    app = _AuthMiddleware(app, config)
    if config.cors_origins:  # outside authentication, since a CORS preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=_cors_origins(config),
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[_REQUEST_ID_HEADER, "retry-after"],
        )
    return _RequestIdMiddleware(_ErrorLogMiddleware(OriginMiddleware(app, config), error_log))


def new_request_id() -> str:
    return f"req_{uuid.uuid4().hex}"


class _RequestIdMiddleware:
    """Sets `request.state.request_id` to the client's id or a new one, and echoes it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        given = request.headers.get(_REQUEST_ID_HEADER, "")
        request_id = given if _VALID_REQUEST_ID.fullmatch(given) else new_request_id()
        request.state.request_id = request_id

        def send_with_id(message: Message) -> Awaitable[None]:  # per token, so no coroutine
            if message["type"] == "http.response.start":
                header = _REQUEST_ID_HEADER.encode(), request_id.encode()
                message["headers"] = [*message["headers"], header]
            return send(message)

        await self._app(scope, receive, send_with_id)


class _ErrorLogMiddleware:
    """Records the error that `error_response` left in the request's state, if any."""

    def __init__(self, app: ASGIApp, error_log: ErrorLog) -> None:
        self._app, self._error_log = app, error_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:
            state = scope["state"]
            if "error" in state and (scope["path"], state["error"][0]) not in _EXPECTED_ERRORS:
                status, reason = state["error"]
                self._error_log.record(scope["path"], status, reason, state["request_id"])


class OriginMiddleware:
    """Rejects requests from foreign web pages, which can reach loopback through a browser.

    A cross-site request shows in `Origin`, and DNS rebinding shows in `Host`.
    """

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._config = config
        self._origins = set(_cors_origins(config))
        self._hosts = {_hostname(host) for host in (config.host, *config.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # Behind a proxy that fails this check, the page must load to show the reason.
        if not (is_page_request(scope) or self._allows_origin(headers)):
            reason = "Pages of this origin may not call the server. Add it to serve.cors_origins."
        elif not self._allows_host(headers, arrived_at=scope["server"][0]):
            reason = "The server does not go by this Host. Add the name to serve.allowed_hosts."
        else:
            return await self._app(scope, receive, send)
        response = error_response(Request(scope), HTTPException(403, reason))
        return await response(scope, receive, send)

    def _allows_origin(self, headers: Headers) -> bool:
        origin = headers.get("origin", "").lower()
        scheme, _, host = origin.partition("://")
        # Other schemes are those of installed apps and extensions. A sandboxed page sends `null`.
        if scheme not in ("http", "https", "null") or {origin, "*"} & self._origins:
            return True
        # Our own page. A proxy may rewrite Host, but only the browser can say `same-origin`.
        same_host = bool(host) and host == headers.get("host", "").lower()
        return same_host or headers.get("sec-fetch-site") == "same-origin"

    def _allows_host(self, headers: Headers, arrived_at: str) -> bool:
        """Off loopback the server can't know its names, so it needs `allowed_hosts` to check."""
        config = self._config
        if config.requires_key or not (config.allowed_hosts or _is_loopback(arrived_at)):
            return True
        name = _hostname(headers.get("host", "localhost"))
        # Nobody can register these, so no page has them: `chitu`, `host.docker.internal`.
        is_private = name.replace("-", "").replace("_", "").isalnum() or name.endswith(
            _PRIVATE_SUFFIXES
        )
        return bool({name, "*"} & self._hosts) or is_private or _is_address(name)


def _cors_origins(config: ServeConfig) -> list[str]:
    """The allowed origins, as a browser spells them."""
    return [origin.rstrip("/").lower() for origin in config.cors_origins]


def _hostname(host: str) -> str:
    """Without scheme, port or brackets."""
    try:
        return (urlsplit(host if "//" in host else f"//{host}").hostname or host).rstrip(".")
    except ValueError:
        return host


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return ip_address(address.removeprefix("::ffff:")).is_loopback


def owner_of(key: str) -> str:
    """The hash that identifies a key in stored records and in the prefix cache."""
    return hashlib.sha256(b"chitu owner\0" + key.encode()).hexdigest()


class _AuthMiddleware:
    """Sets `request.state.owner`, `.priority` and `.is_admin` before any route runs."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._config = config
        self._keys = [(_digest(each.key.encode()), each) for each in config.api_keys]
        # Separate from the routes' pool, so that clients without a key can't exhaust that.
        self._bodies = BodyPool(
            config.max_body_bytes, _UNAUTHENTICATED_BYTES if config.requires_key else OWNER_BYTES
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with ExitStack() as stack:
            try:
                key = await self._authenticate(request, stack) if self._keys else None
            except (HTTPException, EngineError) as error:
                await error_response(request, error)(scope, receive, send)
                return
            request.state.owner = owner_of(key.key) if key else ANONYMOUS
            request.state.priority = key.priority if key else DEFAULT_PRIORITY
            request.state.is_admin = key.admin if key else not self._keys
            await self._app(scope, receive, send)

    async def _authenticate(self, request: Request, stack: ExitStack) -> ApiKey | None:
        if request.scope["path"] == "/health" or is_page_request(request.scope):
            return None
        key = self._match(*_header_keys(request))
        if key is None and _may_hold_json(request):
            request.state.body = body = await self._bodies.receive(request, ANONYMOUS)
            stack.callback(body.close)
            async with body.read() as data:
                key = self._match(*_body_keys(data))
        if key is None and self._config.requires_key:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer <key>`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return key

    def _match(self, *offered: bytes) -> ApiKey | None:
        """Compares every digest in constant time, so that timing reveals nothing about a key."""
        matches = [
            key
            for digest in map(_digest, offered)
            for known, key in self._keys
            if hmac.compare_digest(digest, known)
        ]
        return max(matches, key=lambda key: key.priority, default=None)


class _BodyWithKey(msgspec.Struct):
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
        yield msgspec.json.decode(body, type=_BodyWithKey).api_key.encode()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class DrainMiddleware:
    """After `begin`, answers new requests with 503, and reports when the running ones end."""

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
            await error_response(Request(scope), error)(scope, receive, send)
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
