"""The routes under /v1/responses. FastAPI runs those that are not coroutines on threads."""

import asyncio
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Request, Response
from msgspec import Raw, Struct

from chitu.frontend.client import MEDIUM
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import SamplingParams
from chitu.server.body import Json
from chitu.server.fields import FieldMap, Route
from chitu.server.responses.reply import ResponsesReply
from chitu.server.responses.request import InputHistory, ResponsesRequest
from chitu.server.responses.store import ResponseStore, StoredContext
from chitu.server.serving import ParsedRequest, admit, json_response, parsed_body, ready_models

router = APIRouter()

LARGE_HISTORIES = 2  # in memory at once, as large bodies are

_FIELDS = FieldMap(Route.RESPONSES, SamplingParams, ResponsesRequest)


class _Parsed(Struct):
    fields: Json
    args: ResponsesRequest
    params: SamplingParams
    context: StoredContext
    stores: bool


@router.post("/v1/responses", openapi_extra=_FIELDS.openapi)
async def create_response(request: Request) -> Response:
    """A small body may refer to a long stored history, which counts towards its size."""
    thread_pools = ready_models(request).thread_pools
    slots: asyncio.Semaphore = request.app.state.large_histories
    async with parsed_body(request, partial(_parse, request)) as (parsed, size):
        size += (stored_size := parsed.context.stored_bytes)
        async with slots if stored_size > MEDIUM else nullcontext():
            whole = await thread_pools.run_unless_small(
                size, partial(_with_history, request, parsed)
            )
            return await admit(request, whole, size)


@router.get("/v1/responses/{response_id}")
def retrieve_response(request: Request, response_id: str, stream: bool = False) -> Response:
    if stream:
        raise RequestError("A stored response can't be streamed again.", "stream")
    stored = _store(request).get(request.state.owner, response_id)
    head = msgspec.json.decode(stored.head, type=dict[str, Raw])
    return json_response(head | {"output": [Raw(item.json) for item in stored.output]})


@router.delete("/v1/responses/{response_id}")
def delete_response(request: Request, response_id: str) -> Response:
    _store(request).delete(request.state.owner, response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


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
    return json_response(
        {
            "object": "list",
            "data": [Raw(item.json) for item in data],
            "first_id": data[0].id if data else None,
            "last_id": data[-1].id if data else None,
            "has_more": len(items) > limit,
        }
    )


def _parse(request: Request, raw: Json) -> _Parsed:
    fields = _FIELDS.normalize(request, raw)
    args = checked(fields, ResponsesRequest)
    params = checked({"max_tokens": None} | fields, SamplingParams)
    store: ResponseStore = request.app.state.responses
    context = StoredContext(store, request.state.owner, args.previous_response_id, args.items)
    if context.stored_bytes > (limit := request.app.state.config.serve.max_body_bytes):
        problem = f"The stored items that it recalls exceed serve.max_body_bytes, {limit:,}."
        raise RequestError(problem, "input")
    # A batch's requests have no peer. Storing them would evict their owner's conversations.
    stores = args.store and store.limit > 0 and request.client is not None
    return _Parsed(fields, args, params, context, stores)


def _with_history(request: Request, parsed: _Parsed) -> ParsedRequest:
    history = InputHistory(parsed.context.items(), parsed.args.tools)
    conversation = parsed.args.conversation(history)
    request.app.state.hosted_tools.log(history.catalog.hosted + history.left_out)
    parsed.context.prepare_save(store=parsed.stores)
    save = parsed.context.save if parsed.stores else None
    return ParsedRequest(
        prompts=[(conversation, parsed.params)],
        reply=partial(ResponsesReply, fields=parsed.fields, catalog=history.catalog, save=save),
        stream=parsed.args.stream,
    )


def _store(request: Request) -> ResponseStore:
    store: ResponseStore = request.app.state.responses
    return store
