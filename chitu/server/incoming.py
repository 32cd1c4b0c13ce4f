"""What a route takes from an HTTP request."""

import codecs
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from chitu.client.client import Client
from chitu.client.errors import RequestError, UnavailableError

MAX_BODY_BYTES = 16 * 2**20


def ready_client(request: Request) -> Client:
    client: Client | None = request.app.state.client
    if client is None:
        raise UnavailableError("The model is still loading.")
    client.engine.check_alive()
    return client


async def json_fields(request: Request) -> dict[str, Any]:
    """The body's JSON object. A null field is dropped: clients send it to mean "not set"."""
    try:
        fields = msgspec.json.decode((await _body(request)).removeprefix(codecs.BOM_UTF8))
    except msgspec.ValidationError as error:
        raise RequestError.from_validation(error) from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body can't be read as JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


async def _body(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over {MAX_BODY_BYTES // 2**20} MiB.")
    except ClientDisconnect:
        raise HTTPException(400, "The body ended early.") from None
    return body
