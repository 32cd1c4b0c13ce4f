"""POST /v1/messages and /v1/messages/count_tokens"""

from fastapi import APIRouter, Request, Response

from chitu.client.errors import checked
from chitu.client.params import SamplingParams
from chitu.server.anthropic.reply import MessageReply
from chitu.server.anthropic.request import MessagesRequest, Prompt
from chitu.server.generating import admit, refuse_unsupported
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openai.options import NOT_ELSEWHERE
from chitu.server.openapi import documented
from chitu.server.response import GenerationResponse

router = APIRouter()


@router.post("/v1/messages", openapi_extra=documented(SamplingParams, MessagesRequest))
async def create_message(request: Request) -> Response:
    client = ready_client(request)
    fields = await json_fields(request)
    refuse_unsupported(fields, NOT_ELSEWHERE | {"container": (), "mcp_servers": ()})
    asked = checked(fields, MessagesRequest)
    generation = await admit(request, [(asked.conversation(), asked.sampling_params(fields))])
    reply = MessageReply(generation, client.model)
    return GenerationResponse(generation, reply, stream=asked.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=documented(Prompt))
async def count_tokens(request: Request) -> dict[str, int]:
    client = ready_client(request)
    conversation = checked(await json_fields(request), Prompt).conversation()
    return {"input_tokens": len(await client.tokenize(conversation, add_special_tokens=False))}
