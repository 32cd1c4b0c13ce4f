"""The routes that read and delete stored responses. FastAPI runs them on threads."""

from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Raw

from chitu.frontend.errors import RequestError
from chitu.server.batches.replies import reply
from chitu.server.openai.responses_store import ResponseStore

router = APIRouter()


@router.get("/v1/responses/{response_id}")
def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    if stream:
        raise RequestError("A stored response can't be streamed again.", "stream")
    stored = _store(request).get(request.state.owner, response_id)
    head = msgspec.json.decode(stored.head, type=dict[str, Raw])
    return reply(head | {"output": [Raw(item.json) for item in stored.output]})


@router.delete("/v1/responses/{response_id}")
def delete_response(request: Request, response_id: str) -> Response:
    _store(request).delete(request.state.owner, response_id)
    return reply({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
def list_input_items(
    request: Request,
    response_id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """All that the model was given, earlier turns included."""
    *earlier, last = _store(request).chain(request.state.owner, response_id)
    items = [item for response in earlier for item in response.items] + last.input
    if order == "desc":
        items.reverse()
    if after:
        ids = [item.id for item in items]
        if after not in ids:
            raise RequestError("No input item of this response has that id.", "after")
        items = items[ids.index(after) + 1 :]
    data = items[:limit]
    return reply(
        {
            "object": "list",
            "data": [Raw(item.json) for item in data],
            "first_id": data[0].id if data else None,
            "last_id": data[-1].id if data else None,
            "has_more": len(items) > limit,
        }
    )


def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store
