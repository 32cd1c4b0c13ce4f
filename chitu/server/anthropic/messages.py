"""POST /v1/messages and /v1/messages/count_tokens"""

from fastapi import APIRouter, Request, Response

from chitu.frontend.client import Client
from chitu.frontend.errors import checked
from chitu.frontend.params import SamplingParams
from chitu.server.anthropic.reply import MessageReply
from chitu.server.anthropic.request import MessagesRequest, Prompt
from chitu.server.fields import Dialect, Route
from chitu.server.generating import Json, ParsedRequest, generate
from chitu.server.hosted import log_left_out
from chitu.server.tokens import answer_in_lane

router = APIRouter()

_DIALECT = Dialect(Route.MESSAGES, SamplingParams, MessagesRequest)
_COUNTING = Dialect(Route.TOKENIZE, Prompt)


@router.post("/v1/messages", openapi_extra=_DIALECT.openapi)
async def create_message(request: Request) -> Response:
    return await generate(request, _read)


def _read(request: Request, stated: Json) -> ParsedRequest:
    fields = _DIALECT.vet(request, stated)
    asked = checked(fields, MessagesRequest)
    log_left_out(request, asked.hosted_types())
    prompts = [(asked.conversation(), checked(fields, SamplingParams))]
    return ParsedRequest(prompts=prompts, reply=MessageReply, stream=asked.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=_COUNTING.openapi)
async def count_tokens(request: Request) -> Response:
    def count(client: Client, stated: Json) -> Json:
        conversation = checked(_COUNTING.vet(request, stated), Prompt).conversation()
        return {"input_tokens": len(client.tokenize(conversation, add_special_tokens=False))}

    return await answer_in_lane(request, count)
