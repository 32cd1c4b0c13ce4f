"""vLLM's tokenizer API: POST /tokenize and /detokenize."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from chitu.frontend.client import Client
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import Chat
from chitu.server.body import Json
from chitu.server.fields import FieldMap, Route
from chitu.server.serving import serve_with_tokenizer

router = APIRouter()

# `Chat` validates them. Here they only become optional.
_MESSAGES_SCHEMA = {"type": ["array", "null"], "items": {"type": "object"}}
_Messages = Annotated[Any, Meta(extra_json_schema=_MESSAGES_SCHEMA)]


class _TokenizeRequest(Struct):
    prompt: str | None = None
    messages: _Messages = None  # with the other fields of a chat
    add_special_tokens: bool | None = None  # by default as in completions and chat
    return_token_strs: bool = False


class _DetokenizeRequest(Struct):
    tokens: list[int]


_TOKENIZE_FIELDS = FieldMap(Route.TOKENIZE, Chat, _TokenizeRequest)
_DETOKENIZE_FIELDS = FieldMap(Route.DETOKENIZE, _DetokenizeRequest)


@router.post("/tokenize", openapi_extra=_TOKENIZE_FIELDS.openapi)
async def tokenize(request: Request) -> Response:
    def handle(client: Client, raw: Json) -> Json:
        fields = _TOKENIZE_FIELDS.normalize(request, raw)
        args = checked(fields, _TokenizeRequest)
        if (args.prompt is None) == (args.messages is None):
            raise RequestError("Send either a prompt or messages.")
        prompt = checked(fields, Chat).conversation() if args.prompt is None else args.prompt
        add_special_tokens = fields.get("add_special_tokens", isinstance(prompt, str))
        tokens = client.tokenize(prompt, add_special_tokens=add_special_tokens)
        reply = {"count": len(tokens), "max_model_len": client.ready.max_seq_len, "tokens": tokens}
        if args.return_token_strs:
            labels = {token: client.tokenizer.label(token) for token in set(tokens)}
            return reply | {"token_strs": [labels[token] for token in tokens]}
        return reply

    return await serve_with_tokenizer(request, handle)


@router.post("/detokenize", openapi_extra=_DETOKENIZE_FIELDS.openapi)
async def detokenize(request: Request) -> Response:
    def handle(client: Client, raw: Json) -> Json:
        args = checked(_DETOKENIZE_FIELDS.normalize(request, raw), _DetokenizeRequest)
        return {"prompt": client.detokenize(args.tokens)}

    return await serve_with_tokenizer(request, handle)
