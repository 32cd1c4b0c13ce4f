"""Exceptions as HTTP errors, in the shape that the caller's dialect has."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from chitu.frontend.errors import (
    ContextLengthError,
    EngineError,
    OverloadedError,
    RequestError,
    UnavailableError,
)
from chitu.server.anthropic import errors as anthropic

logger = logging.getLogger(__name__)

RETRY_SECONDS = 1


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status, and OpenAI's error object."""
    message, param = str(error), None
    match error:
        case RequestError():
            status, param = 400, error.param
        case RequestValidationError():  # of a query parameter
            first = error.errors()[0]
            return describe(RequestError(first["msg"], first["loc"][-1]))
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
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else status
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def response(request: Request, error: Exception) -> JSONResponse:
    status, body = describe(error)
    message = body["error"]["message"]
    request.state.refusal = status, message
    if request.scope["path"].startswith("/v1/messages"):
        if isinstance(error, ContextLengthError):  # in the form that Claude Code reads
            message = (
                f"prompt is too long: {error.needed} tokens > {error.limit} maximum. {message}"
            )
        body = anthropic.body(status, message)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if status == 429:
        headers["Retry-After"] = str(RETRY_SECONDS)
    return JSONResponse(body, status, headers)


async def respond(request: Request, error: Exception) -> JSONResponse:
    """The app's exception handler. Were it not a coroutine, it would be sent to a thread."""
    return response(request, error)
