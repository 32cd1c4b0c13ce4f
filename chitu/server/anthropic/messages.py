"""POST /v1/messages and /v1/messages/count_tokens"""

from fastapi import APIRouter, Request, Response

from chitu.client.errors import checked
from chitu.client.params import SamplingParams
from chitu.server.anthropic.reply import MessageReply
from chitu.server.anthropic.request import MessagesRequest, Prompt
from chitu.server.fields import Dialect, Route
from chitu.server.generating import admit
from chitu.server.incoming import json_fields, ready_client
from chitu.server.response import GenerationResponse

router = APIRouter()

_DIALECT = Dialect(Route.MESSAGES, SamplingParams, MessagesRequest)
_COUNTING = Dialect(Route.TOKENIZE, Prompt)


@router.post("/v1/messages", openapi_extra=_DIALECT.openapi)
async def create_message(request: Request) -> Response:
    client = ready_client(request)
    fields = _DIALECT.vet(request, await json_fields(request))
    asked = checked(fields, MessagesRequest)
    generation = await admit(request, [(asked.conversation(), checked(fields, SamplingParams))])
    reply = MessageReply(generation, client.model)
    return GenerationResponse(generation, reply, stream=asked.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=_COUNTING.openapi)
async def count_tokens(request: Request) -> dict[str, int]:
    client = ready_client(request)
    fields = _COUNTING.vet(request, await json_fields(request))
    conversation = checked(fields, Prompt).conversation()
    return {"input_tokens": len(client.tokenize(conversation, add_special_tokens=False))}
