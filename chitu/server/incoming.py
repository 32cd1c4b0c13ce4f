"""What a route takes from an HTTP request, and the limits on it."""

import codecs
from array import array
from collections.abc import AsyncGenerator
from itertools import accumulate
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive

from chitu.client.client import Client
from chitu.client.errors import RequestError, UnavailableError

# Far more than any schema needs, and too few to overflow whatever walks one recursively.
MAX_NESTING = 64
MAX_CONTAINERS = 200_000

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # a level in or out, as signed bytes
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b'[{]}"')


def ready_client(request: Request) -> Client:
    client: Client | None = request.app.state.client
    if client is None:
        raise UnavailableError("The model is still loading.")
    client.engine.check_alive()
    return client


async def json_fields(request: Request) -> dict[str, Any]:
    return decode_fields(await read_body(request, request.app.state.config.serve.max_body_bytes))


def decode_fields(data: bytes) -> dict[str, Any]:
    """A JSON object. A null field is dropped: clients send it to mean "not set"."""
    _check_shape(data)
    try:
        fields = msgspec.json.decode(data)
    except msgspec.ValidationError as error:
        raise RequestError.from_validation(error) from None
    except ValueError as error:
        raise RequestError(f"The request can't be read as JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError("The request must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


async def read_body(request: Request, limit: int) -> bytes:
    body = b"".join([chunk async for chunk in body_chunks(request, limit)])
    return body.removeprefix(codecs.BOM_UTF8)


async def body_chunks(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    """A body that declares too great a length is refused before any of it is read."""
    too_large = HTTPException(413, f"The body is over the limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            if size > limit:
                raise too_large
            yield chunk
    except ClientDisconnect:
        raise HTTPException(400, "The body ended early.") from None


def replay(body: bytes, then: Receive) -> Receive:
    """Hands an app a body that is already in memory."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await then()

    return receive


def _check_shape(data: bytes) -> None:
    """From the bytes, before decoding: millions of empty arrays would stall every stream."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEPS, delete=_NOT_MARKS).replace(b'""', b"")
    steps = b"".join(marks.split(b'"')[::2])  # every other piece is inside a string
    if max(accumulate(array("b", steps[: 2 * MAX_CONTAINERS])), default=0) > MAX_NESTING:
        raise RequestError(f"The JSON is nested more than {MAX_NESTING} levels deep.")
    if len(steps) > 2 * MAX_CONTAINERS:
        raise RequestError(f"The JSON has more than {MAX_CONTAINERS:,} arrays and objects.")
