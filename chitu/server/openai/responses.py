"""POST /v1/responses. The server keeps no conversations: each request carries all of its own."""

from fastapi import APIRouter, Request, Response

from chitu.client.errors import RequestError, checked
from chitu.client.params import SamplingParams
from chitu.server.generating import admit, refuse_unsupported
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openai.options import NOT_ELSEWHERE
from chitu.server.openai.responses_reply import ResponsesReply
from chitu.server.openai.responses_request import ResponsesRequest
from chitu.server.openapi import documented
from chitu.server.response import GenerationResponse

router = APIRouter()

_STATEFUL = ("store", "previous_response_id", "conversation", "prompt", "background")


@router.post("/v1/responses", openapi_extra=documented(SamplingParams, ResponsesRequest))
async def create_response(request: Request) -> Response:
    client = ready_client(request)
    fields = await json_fields(request)
    for name in filter(fields.get, _STATEFUL):
        raise RequestError("This server stores nothing. Send the whole history as input.", name)
    refuse_unsupported(fields, NOT_ELSEWHERE | {"truncation": ("disabled",)})
    asked = checked(fields, ResponsesRequest)
    generation = await admit(request, [(asked.conversation(), asked.sampling_params(fields))])
    reply = ResponsesReply(generation, client.model, fields)
    return GenerationResponse(generation, reply, stream=asked.stream)
