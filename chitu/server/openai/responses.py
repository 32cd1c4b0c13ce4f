"""POST /v1/responses. The server keeps no conversations: each request carries all of its own."""

from fastapi import APIRouter, Request, Response

from chitu.client.errors import checked
from chitu.client.params import SamplingParams
from chitu.server.fields import Dialect, Route
from chitu.server.generating import admit
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openai.responses_reply import ResponsesReply
from chitu.server.openai.responses_request import ResponsesRequest
from chitu.server.response import GenerationResponse

router = APIRouter()

_DIALECT = Dialect(Route.RESPONSES, SamplingParams, ResponsesRequest)


@router.post("/v1/responses", openapi_extra=_DIALECT.openapi)
async def create_response(request: Request) -> Response:
    client = ready_client(request)
    fields = _DIALECT.vet(request, await json_fields(request))
    asked = checked(fields, ResponsesRequest)
    params = checked({"max_tokens": None} | fields, SamplingParams)
    generation = await admit(request, [(asked.conversation(), params)])
    reply = ResponsesReply(generation, client.model, fields)
    return GenerationResponse(generation, reply, stream=asked.stream)
