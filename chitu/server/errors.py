"""Exceptions as HTTP errors, in OpenAI's or Anthropic's format, and the log of them."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import compile_path

from chitu.frontend.errors import (
    ContextLengthError,
    EngineError,
    OverloadedError,
    RequestError,
    UnavailableError,
    UnknownModelError,
)

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1

_MAX_LOGGED = 300  # characters of a path or message, which the client controls

_CODES: dict[type, str] = {
    ContextLengthError: "context_length_exceeded",
    UnknownModelError: "model_not_found",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


async def handle_exception(request: Request, error: Exception) -> JSONResponse:
    """The app's exception handler. It is a coroutine so that Starlette uses no thread."""
    return error_response(request, error)


def error_response(request: Request, error: Exception) -> JSONResponse:
    """Also leaves the status and message in the request's state, for the error log."""
    status, body = describe_error(error)
    message = body["error"]["message"]
    request.state.error = status, message
    if request.scope["path"].startswith("/v1/messages"):
        if isinstance(error, ContextLengthError):  # in the form that Claude Code reads
            message = (
                f"prompt is too long: {error.needed} tokens > {error.limit} maximum. {message}"
            )
        body = anthropic_error(status, message)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status == 429:
        headers["Retry-After"] = str(RETRY_SECONDS)
    return JSONResponse(body, status, headers)


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status, and OpenAI's error object."""
    message, param = str(error), None
    match error:
        case RequestError():
            status, param = 404 if isinstance(error, UnknownModelError) else 400, error.param
        case RequestValidationError():  # of a query parameter
            first = error.errors()[0]
            return describe_error(RequestError(first["msg"], first["loc"][-1]))
        case HTTPException():
            status, message = error.status_code, error.detail
        case OverloadedError():
            status = 429
        case UnavailableError():
            status = 503
        case EngineError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "The server failed on this request. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = _CODES.get(type(error), status)
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def anthropic_error(status: int, message: str) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class ErrorLog:
    """Logs and counts error responses. An unknown path counts as `other`, to bound the labels."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.counts: Counter[tuple[str, int]] = Counter()
        self._routes = [(compile_path(path)[0], path) for path in paths]

    def record(self, path: str, status: int, reason: str, request_id: str = "-") -> None:
        route = next((name for pattern, name in self._routes if pattern.match(path)), "other")
        self.counts[route, status] += 1
        details = path[:_MAX_LOGGED], status, reason[:_MAX_LOGGED]
        logger.info("Refused request %s to %r with %d: %r", request_id, *details)
