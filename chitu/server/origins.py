"""Keeps web pages out. A page runs in the user's browser, so loopback is no barrier to it."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from chitu.config.schema import ServeConfig
from chitu.server import errors

_PRIVATE = (".localhost", ".internal")


def cors_origins(config: ServeConfig) -> list[str]:
    """As a browser spells them."""
    return [origin.rstrip("/").lower() for origin in config.cors_origins]


class Origins:
    """A page can post to any address, which `Origin` shows. To read replies too, it points its own
    name at this machine, which `Host` shows."""

    def __init__(self, app: ASGIApp, config: ServeConfig) -> None:
        self._app = app
        self._config = config
        self._origins = set(cors_origins(config))
        self._hosts = {_name(host) for host in (config.host, *config.allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not self._allows_origin(headers):
            reason = "Pages of this origin may not call the server. Add it to serve.cors_origins."
        elif not self._allows_host(headers, arrived_at=scope["server"][0]):
            reason = "The server does not go by this Host. Add the name to serve.allowed_hosts."
        else:
            return await self._app(scope, receive, send)
        refusal = errors.response(Request(scope), HTTPException(403, reason))
        return await refusal(scope, receive, send)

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
        """A network gives the server names that it can't know, so there only a list is checked."""
        config = self._config
        if config.requires_key or not (config.allowed_hosts or _is_loopback(arrived_at)):
            return True
        name = _name(headers.get("host", "localhost"))
        # Nobody can register these, so no page has them: `chitu`, `host.docker.internal`.
        is_private = name.replace("-", "").replace("_", "").isalnum() or name.endswith(_PRIVATE)
        return bool({name, "*"} & self._hosts) or is_private or _is_address(name)


def _name(host: str) -> str:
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
