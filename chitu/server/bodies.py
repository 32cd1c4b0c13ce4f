"""Request bodies on their way in, with a bound on the memory that they take together.

A body is received at its sender's pace, and overflows to a temporary file. Only a whole one waits
for a place in memory, so a slow sender holds up nobody.
"""

import asyncio
import codecs
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, nullcontext, suppress
from tempfile import SpooledTemporaryFile

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from chitu.frontend.client import SMALL, lane_of
from chitu.frontend.errors import OverloadedError, UnavailableError

MEMORY_BYTES = 32 * 2**20  # beyond these, all but small bodies go to disk
OWNER_BYTES = 2**30  # for all of one owner's
_PLACES = {1: 16, 2: 2}  # for whole bodies, by lane


class Bodies:
    def __init__(self, limit: int, owner_bytes: int = OWNER_BYTES) -> None:
        """`limit` is for one body."""
        self.limit, self.owner_bytes = limit, max(owner_bytes, 4 * limit)
        self.held: Counter[str] = Counter()  # bytes, by owner
        self.in_memory = 0
        self.places = {lane: asyncio.Semaphore(most) for lane, most in _PLACES.items()}

    async def receive(self, request: Request, owner: str) -> "Body":
        """The caller closes it."""
        body = Body(self, owner)
        try:
            async for chunk in body_chunks(request, self.limit):
                body.write(chunk)
        except BaseException:
            body.close()
            raise
        return body


class Body:
    def __init__(self, bodies: Bodies, owner: str) -> None:
        self.size = 0
        self._all, self._owner = bodies, owner
        self._file = SpooledTemporaryFile()  # noqa: SIM115 (see `close`)
        self._in_memory = 0

    def write(self, chunk: bytes) -> None:
        everyone, was_in_memory = self._all, self._in_memory == self.size
        self.size += len(chunk)
        everyone.held[self._owner] += len(chunk)
        if self.size > SMALL and everyone.held[self._owner] > everyone.owner_bytes:
            raise OverloadedError(
                "Too many large requests are arriving at once. Try again shortly."
            )
        fits = was_in_memory and (self.size <= SMALL or everyone.in_memory < MEMORY_BYTES)
        self._count_memory(self.size if fits else 0)
        try:
            if not fits:
                self._file.rollover()
            self._file.write(chunk)
            self._file.flush()
        except OSError as error:
            raise UnavailableError(f"The body can't be kept in TMPDIR: {error.strerror}.") from None

    @asynccontextmanager
    async def whole(self) -> AsyncGenerator[bytes, None]:
        """It has a place in memory meanwhile, and so has whatever is made of it."""
        async with self._all.places.get(lane_of(self.size), nullcontext()):
            self._file.seek(0)
            yield self._file.read().removeprefix(codecs.BOM_UTF8)

    def close(self) -> None:
        self._all.held[self._owner] -= self.size
        self._count_memory(0)
        self.size = 0
        with suppress(OSError):  # it tries a failed write once more
            self._file.close()

    def _count_memory(self, size: int) -> None:
        self._all.in_memory += size - self._in_memory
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
