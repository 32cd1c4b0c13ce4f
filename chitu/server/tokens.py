"""POST /tokenize and /detokenize, as vLLM has them."""

from collections.abc import Callable

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Struct

from chitu.frontend.client import Client
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.messages import Chat
from chitu.server.fields import Dialect, Route
from chitu.server.generating import Json
from chitu.server.incoming import parsed_body, ready_client

router = APIRouter()


class _Tokenize(Struct):
    prompt: str | None = None
    messages: list[Json] | None = None  # with the other fields of a chat
    add_special_tokens: bool | None = None  # by default as in completions and chat
    return_token_strs: bool = False


class _Detokenize(Struct):
    tokens: list[int]


_TOKENIZE = Dialect(Route.TOKENIZE, Chat, _Tokenize)
_DETOKENIZE = Dialect(Route.DETOKENIZE, _Detokenize)


@router.post("/tokenize", openapi_extra=_TOKENIZE.openapi)
async def tokenize(request: Request) -> Response:
    def answer(client: Client, stated: Json) -> Json:
        fields = _TOKENIZE.vet(request, stated)
        asked = checked(fields, _Tokenize)
        if (asked.prompt is None) == (asked.messages is None):
            raise RequestError("Send either a prompt or messages.")
        prompt = checked(fields, Chat).conversation() if asked.prompt is None else asked.prompt
        add_special_tokens = fields.get("add_special_tokens", isinstance(prompt, str))
        tokens = client.tokenize(prompt, add_special_tokens=add_special_tokens)
        reply = {"count": len(tokens), "max_model_len": client.ready.max_seq_len, "tokens": tokens}
        if asked.return_token_strs:
            labels = {token: client.tokenizer.label(token) for token in set(tokens)}
            return reply | {"token_strs": [labels[token] for token in tokens]}
        return reply

    return await answer_in_lane(request, answer)


@router.post("/detokenize", openapi_extra=_DETOKENIZE.openapi)
async def detokenize(request: Request) -> Response:
    def answer(client: Client, stated: Json) -> Json:
        asked = checked(_DETOKENIZE.vet(request, stated), _Detokenize)
        return {"prompt": client.detokenize(asked.tokens)}

    return await answer_in_lane(request, answer)


async def answer_in_lane(request: Request, answer: Callable[[Client, Json], Json]) -> Response:
    """For a route that needs the tokenizer and not the engine."""
    client = ready_client(request)
    async with parsed_body(request, dict) as (stated, size):
        body = await client.lanes.run(size, lambda: msgspec.json.encode(answer(client, stated)))
    return Response(body, media_type="application/json")
