"""Exceptions as OpenAI's error objects."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from chitu.client.errors import EngineError, RequestError, UnavailableError

logger = logging.getLogger(__name__)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    message, param = str(error), None
    match error:
        case RequestError():
            status, param = 400, error.param
        case HTTPException():
            status, message = error.status_code, error.detail
        case UnavailableError():
            status = 503
        case EngineError():
            status = 500
        case _:
            logger.error("A request failed", exc_info=error)
            status, message = 500, "The server failed on this request. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": status}}


async def respond(_: Request, error: Exception) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, error.headers if isinstance(error, HTTPException) else None)
