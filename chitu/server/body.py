"""Request bodies: receiving and decoding them within limits, and describing them for OpenAPI.

A body is received at its sender's pace, and overflows to a temporary file. Only a complete one
waits for a slot in which to be parsed, so a slow sender holds up nobody.
"""

import asyncio
import codecs
from array import array
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, nullcontext, suppress
from itertools import accumulate
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from chitu.frontend.client import SMALL, size_class
from chitu.frontend.errors import OverloadedError, RequestError, UnavailableError

Json = dict[str, Any]

_MEMORY_BYTES = 32 * 2**20  # beyond these, all but small bodies go to disk
OWNER_BYTES = 2**30  # for all the bodies of one API key
_PARSE_SLOTS = {1: 16, 2: 2}  # bodies being parsed at once, by size class (medium, large)

# Far more than any schema needs, and too few to overflow whatever walks one recursively.
MAX_NESTING = 64
# Decoding holds the GIL, whichever thread does it. These keep that to about a tenth of a second.
MAX_CONTAINERS = 200_000
MAX_STRINGS = 400_000  # keys count too
MAX_VALUES = 1_100_000
MAX_FIELDS = 1000  # at the top level

_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # a level in or out, as signed bytes
_NON_STRUCTURAL = bytes(byte for byte in range(256) if byte not in b'[{]}",')


class BodyPool:
    """Bounds the memory and disk that bodies take together. `limit` is for one body."""

    def __init__(self, limit: int, owner_bytes: int = OWNER_BYTES) -> None:
        self.limit, self.owner_bytes = limit, max(owner_bytes, 4 * limit)
        self.held: Counter[str] = Counter()  # bytes, by owner
        self.in_memory = 0
        self.slots = {lane: asyncio.Semaphore(count) for lane, count in _PARSE_SLOTS.items()}

    async def receive(self, request: Request, owner: str) -> "RequestBody":
        """Receives the whole body, which the caller must close."""
        body = RequestBody(self, owner)
        try:
            async for chunk in body_chunks(request, self.limit):
                body.write(chunk)
        except BaseException:
            body.close()
            raise
        return body


class RequestBody:
    """A body in memory, or in a temporary file if it is large and memory is short."""

    def __init__(self, pool: BodyPool, owner: str) -> None:
        self.size = 0
        self._pool, self._owner = pool, owner
        self._file = SpooledTemporaryFile()  # noqa: SIM115 (see `close`)
        self._in_memory = 0

    def write(self, chunk: bytes) -> None:
        pool, was_in_memory = self._pool, self._in_memory == self.size
        self.size += len(chunk)
        pool.held[self._owner] += len(chunk)
        if self.size > SMALL and pool.held[self._owner] > pool.owner_bytes:
            raise OverloadedError(
                "Too many large requests are arriving at once. Try again shortly."
            )
        fits = was_in_memory and (self.size <= SMALL or pool.in_memory < _MEMORY_BYTES)
        self._count_memory(self.size if fits else 0)
        try:
            if not fits:
                self._file.rollover()
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            raise UnavailableError(f"The body can't be kept in TMPDIR: {error.strerror}.") from None

    @asynccontextmanager
    async def read(self) -> AsyncGenerator[bytes, None]:
        """Waits for a slot for its size, and holds it while the caller parses the bytes."""
        async with self._pool.slots.get(size_class(self.size), nullcontext()):
            self._file.seek(0)
            yield self._file.read().removeprefix(codecs.BOM_UTF8)

    def close(self) -> None:
        self._pool.held[self._owner] -= self.size
        self._count_memory(0)
        self.size = 0
        with suppress(OSError):  # closing retries a failed write
            self._file.close()

    def _count_memory(self, size: int) -> None:
        self._pool.in_memory += size - self._in_memory
        self._in_memory = size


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


def decode_fields(data: bytes) -> Json:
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


def _check_shape(data: bytes) -> None:
    """Bounds the JSON before decoding it: millions of empty arrays would stall every stream."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_STRINGS:
        raise RequestError(f"The JSON has more than {MAX_STRINGS:,} strings and keys.")
    structure = unescaped.translate(_DEPTH_CHANGES, delete=_NON_STRUCTURAL).replace(b'""', b"")
    structure = b"".join(structure.split(b'"')[::2])  # every other piece is inside a string
    if structure.count(b",") >= MAX_VALUES:
        raise RequestError(f"The JSON has more than {MAX_VALUES:,} values.")
    brackets = structure.replace(b",", b"")
    if max(accumulate(array("b", brackets[: 2 * MAX_CONTAINERS])), default=0) > MAX_NESTING:
        raise RequestError(f"The JSON is nested more than {MAX_NESTING} levels deep.")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise RequestError(f"The JSON has more than {MAX_CONTAINERS:,} arrays and objects.")


def openapi_body(*structs: type, media_type: str = "application/json") -> Json:
    """A route's `openapi_extra`, which FastAPI can't derive since the routes decode with msgspec.

    The body has the fields of all `structs`, and later ones win.
    """
    references, definitions = msgspec.json.schema_components(structs, ref_template="{name}")
    properties: Json = {}
    required: set[str] = set()
    for reference in references:
        schema = _inline_refs(reference, definitions)
        properties |= schema["properties"]
        required = required - schema["properties"].keys() | set(schema["required"])
    body = {"type": "object", "properties": properties, "required": sorted(required)}
    return {"requestBody": {"required": True, "content": {media_type: {"schema": body}}}}


def _inline_refs(node: Any, definitions: dict[str, Json]) -> Any:
    """Without references, since each API has its own Message, Tool and so on."""
    match node:
        case {"$ref": str(name), **siblings}:
            # Where a type holds itself, it is described as anything.
            return _inline_refs(definitions[name] | siblings, definitions | {name: {}})
        case dict():
            return {
                key: _inline_refs(value, definitions)
                for key, value in node.items()
                if key != "discriminator"  # it points to the definitions by name
            }
        case list():
            return [_inline_refs(item, definitions) for item in node]
    return node
