"""POST /v1/responses. The server keeps no conversations: each request carries all of its own."""

from functools import partial

from fastapi import APIRouter, Request, Response

from chitu.client.errors import checked
from chitu.client.params import SamplingParams
from chitu.server.fields import Dialect, Route
from chitu.server.generating import Json, ParsedRequest, generate
from chitu.server.openai.responses_reply import ResponsesReply
from chitu.server.openai.responses_request import ResponsesRequest

router = APIRouter()

_DIALECT = Dialect(Route.RESPONSES, SamplingParams, ResponsesRequest)


@router.post("/v1/responses", openapi_extra=_DIALECT.openapi)
async def create_response(request: Request) -> Response:
    return await generate(request, _read)


def _read(request: Request, stated: Json) -> ParsedRequest:
    fields = _DIALECT.vet(request, stated)
    asked = checked(fields, ResponsesRequest)
    params = checked({"max_tokens": None} | fields, SamplingParams)
    return ParsedRequest(
        prompts=[(asked.conversation(), params)],
        reply=partial(ResponsesReply, fields=fields),
        stream=asked.stream,
    )
