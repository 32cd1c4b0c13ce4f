"""POST /tokenize and /detokenize, as vLLM has them."""

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Struct

from chitu.client.errors import RequestError, checked
from chitu.client.messages import Chat
from chitu.server.generating import Json
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openapi import documented

router = APIRouter()


class _Tokenize(Struct):
    prompt: str | None = None
    messages: list[Json] | None = None  # with the other fields of a chat
    add_special_tokens: bool | None = None  # by default as in completions and chat
    return_token_strs: bool = False


class _Detokenize(Struct):
    tokens: list[int]


@router.post("/tokenize", openapi_extra=documented(Chat, _Tokenize))
async def tokenize(request: Request) -> Response:
    client = ready_client(request)
    fields = await json_fields(request)
    asked = checked(fields, _Tokenize)
    if (asked.prompt is None) == (asked.messages is None):
        raise RequestError("Send either a prompt or messages.")
    prompt = checked(fields, Chat).conversation() if asked.prompt is None else asked.prompt
    add_special_tokens = fields.get("add_special_tokens", isinstance(prompt, str))
    tokens = await client.tokenize(prompt, add_special_tokens=add_special_tokens)
    reply: Json = {
        "count": len(tokens),
        "max_model_len": client.ready.max_seq_len,
        "tokens": tokens,
    }
    if asked.return_token_strs:
        reply["token_strs"] = list(map(client.tokenizer.label, tokens))
    return Response(msgspec.json.encode(reply), media_type="application/json")


@router.post("/detokenize", openapi_extra=documented(_Detokenize))
async def detokenize(request: Request) -> dict[str, str]:
    client = ready_client(request)
    asked = checked(await json_fields(request), _Detokenize)
    return {"prompt": await client.detokenize(asked.tokens)}
