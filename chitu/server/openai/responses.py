"""POST /v1/responses."""

import asyncio
from contextlib import nullcontext
from functools import partial

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from chitu.frontend.client import MEDIUM
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.params import SamplingParams
from chitu.server.fields import Dialect, Route
from chitu.server.generating import Json, ParsedRequest, admit
from chitu.server.hosted import log_left_out
from chitu.server.incoming import parsed_body, ready_client
from chitu.server.openai.responses_items import History
from chitu.server.openai.responses_reply import ResponsesReply
from chitu.server.openai.responses_request import ResponsesRequest
from chitu.server.openai.responses_store import ResponseStore
from chitu.server.openai.responses_turn import Turn

router = APIRouter()

LARGE_HISTORIES = 2  # in memory at once, as large bodies are

_DIALECT = Dialect(Route.RESPONSES, SamplingParams, ResponsesRequest)


class _Parsed(Struct):
    fields: Json
    asked: ResponsesRequest
    params: SamplingParams
    turn: Turn
    stores: bool


@router.post("/v1/responses", openapi_extra=_DIALECT.openapi)
async def create_response(request: Request) -> Response:
    """A small body may recall a long history, so the two together choose the lane."""
    lanes = ready_client(request).lanes
    places: asyncio.Semaphore = request.app.state.large_histories
    async with parsed_body(request, partial(_read, request)) as (parsed, size):
        size += (recalled := parsed.turn.recalled_bytes)
        async with places if recalled > MEDIUM else nullcontext():
            whole = await lanes.run_unless_small(size, partial(_with_history, request, parsed))
            return await admit(request, whole, size)


def _read(request: Request, stated: Json) -> _Parsed:
    fields = _DIALECT.vet(request, stated)
    asked = checked(fields, ResponsesRequest)
    params = checked({"max_tokens": None} | fields, SamplingParams)
    store: ResponseStore = request.app.state.responses
    turn = Turn(store, request.state.owner, asked.previous_response_id, asked.items)
    if turn.recalled_bytes > (limit := request.app.state.config.serve.max_body_bytes):
        problem = f"The stored items that it recalls exceed serve.max_body_bytes, {limit:,}."
        raise RequestError(problem, "input")
    # A batch's lines come from no peer. Stored, they would push out their owner's conversations.
    stores = asked.store and store.limit > 0 and request.client is not None
    return _Parsed(fields, asked, params, turn, stores)


def _with_history(request: Request, parsed: _Parsed) -> ParsedRequest:
    history = History(parsed.turn.items(), parsed.asked.tools)
    conversation = parsed.asked.conversation(history)
    log_left_out(request, history.catalog.hosted + history.left_out)
    parsed.turn.settle(store=parsed.stores)
    save = parsed.turn.save if parsed.stores else None
    return ParsedRequest(
        prompts=[(conversation, parsed.params)],
        reply=partial(ResponsesReply, fields=parsed.fields, catalog=history.catalog, save=save),
        stream=parsed.asked.stream,
    )
