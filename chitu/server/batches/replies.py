"""What the routes of files and batches share."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Annotated, TypeVar

import msgspec
from fastapi import Depends, Request, Response
from starlette.exceptions import HTTPException

from chitu.server.batches.access import Access
from chitu.server.batches.records import Batch, File
from chitu.server.batches.storage import Storage

T = TypeVar("T")


def _access(request: Request) -> Access:
    storage: Storage = request.app.state.storage
    storage.check_format()
    return Access(storage, request.state.owner, request.app.state.config.serve)


CallersAccess = Annotated[Access, Depends(_access)]


def found(thing: T | None, id_: str) -> T:
    if thing is None:
        raise HTTPException(404, f"Nothing here has the id {id_}.")
    return thing


def reply(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


def page(
    oldest_first: list[str],
    read: Callable[[str], File | Batch | None],
    after: str | None,
    limit: int,
    order: str = "desc",
) -> Response:
    """`after` need not exist any more, so a client may delete as it lists."""
    ids: Iterable[str] = oldest_first if order == "asc" else reversed(oldest_first)
    if after:
        ids = (id_ for id_ in ids if (id_ > after if order == "asc" else id_ < after))
    records = filter(None, map(read, ids))
    data = list(islice(records, limit))
    return reply(
        {
            "object": "list",
            "data": data,
            "first_id": data[0].id if data else None,
            "last_id": data[-1].id if data else None,
            "has_more": next(records, None) is not None,
        }
    )
