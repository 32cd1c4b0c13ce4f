"""What a route takes from an HTTP request, and the limits on it."""

from array import array
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager, closing
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.types import Message, Receive

from chitu.frontend.client import Client
from chitu.frontend.errors import RequestError, UnavailableError

T = TypeVar("T")

# Far more than any schema needs, and too few to overflow whatever walks one recursively.
MAX_NESTING = 64
# Decoding holds the GIL, whichever thread does it. These keep that to about a tenth of a second.
MAX_CONTAINERS = 200_000
MAX_STRINGS = 400_000  # keys count too
MAX_VALUES = 1_100_000
MAX_FIELDS = 1000  # at the top level

_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # a level in or out, as signed bytes
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in b'[{]}",')


def ready_client(request: Request) -> Client:
    client: Client | None = request.app.state.client
    if client is None:
        raise UnavailableError("The model is still loading.")
    client.engine.check_alive()
    return client


async def json_fields(request: Request) -> dict[str, Any]:
    async with parsed_body(request, dict) as (fields, _):
        return fields


@asynccontextmanager
async def parsed_body(
    request: Request, parse: Callable[[dict[str, Any]], T]
) -> AsyncGenerator[tuple[T, int], None]:
    """What `parse` makes of the fields, and the body's size. It counts as in memory meanwhile."""
    lanes, state = ready_client(request).lanes, request.scope["state"]
    # Auth has received it already if it had to look for the key there.
    body = state.get("body") or await request.app.state.bodies.receive(request, state["owner"])
    with closing(body):
        async with body.whole() as data:
            parsed = await lanes.run_unless_small(len(data), lambda: parse(decode_fields(data)))
            data = b""
            yield parsed, body.size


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
    if len(fields) > MAX_FIELDS:
        raise RequestError(f"The request has more than {MAX_FIELDS:,} fields.")
    return {name: value for name, value in fields.items() if value is not None}


def replay(body: bytes, then: Receive) -> Receive:
    """Hands an app a body that is already in memory."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await then()

    return receive


def _check_shape(data: bytes) -> None:
    """From the bytes, before decoding: millions of empty arrays would stall every stream."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_STRINGS:
        raise RequestError(f"The JSON has more than {MAX_STRINGS:,} strings and keys.")
    marks = unescaped.translate(_STEPS, delete=_NOT_MARKS).replace(b'""', b"")
    marks = b"".join(marks.split(b'"')[::2])  # every other piece is inside a string
    if marks.count(b",") >= MAX_VALUES:
        raise RequestError(f"The JSON has more than {MAX_VALUES:,} values.")
    steps = marks.replace(b",", b"")
    if max(accumulate(array("b", steps[: 2 * MAX_CONTAINERS])), default=0) > MAX_NESTING:
        raise RequestError(f"The JSON is nested more than {MAX_NESTING} levels deep.")
    if len(steps) > 2 * MAX_CONTAINERS:
        raise RequestError(f"The JSON has more than {MAX_CONTAINERS:,} arrays and objects.")
