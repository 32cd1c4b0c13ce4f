"""OpenAI's /v1/embeddings, and /v1/rerank in Cohere's and Jina's shape."""

import asyncio
import struct
from collections.abc import Awaitable
from functools import partial
from typing import Annotated, Literal, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException

from chitu.frontend.client import PoolingJob
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.pooling import MAX_INPUTS, EmbeddingParams, ScoringParams
from chitu.server.body import Json, openapi_body
from chitu.server.serving import (
    MAX_TOKENS,
    json_response,
    parsed_body,
    requested_model,
    split_prompts,
)

router = APIRouter()

T = TypeVar("T", bound=Struct)

# Other servers' fields that would change the answer, and the values that don't.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "embed_dtype": ("float32",),
    "output_dtype": ("float",),
    "endianness": ("native", "little"),
    "truncation_side": ("right",),
    "truncation_direction": ("right", "Right"),
    "use_activation": (True,),
    "activation": (True,),
    "normalize": (),
    "normalized": (),
    "raw_scores": (False,),
    "late_chunking": (False,),
    "task": (),
    "messages": (),
    "rank_fields": ([], ["text"]),
    "max_chunks_per_doc": (),
    "max_tokens_per_query": (0,),
}
# Nothing is cached, so no salt is needed.
_IGNORED = {"model", "user", "api_key", "priority", "request_id", "rid", "cache_salt"}
_ALIASES = {"truncation": "truncate", "top_k": "top_n", "output_dimension": "dimensions"}


class _EmbeddingRequest(EmbeddingParams, kw_only=True):
    input: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"


class _Document(Struct):
    text: str


class _RerankRequest(ScoringParams, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(max_length=MAX_INPUTS)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True


@router.post("/v1/embeddings", openapi_extra=openapi_body(_EmbeddingRequest))
async def embed(request: Request) -> Response:
    async with parsed_body(request, partial(_parse, request, _EmbeddingRequest)) as (args, size):
        name, client, _ = requested_model(request, "embed")
        if len(inputs := split_prompts(args.input, "input")) > MAX_INPUTS:
            raise RequestError(f"There must be at most {MAX_INPUTS} inputs.", "input")
        job = await client.admit_pooling(
            client.pooling.texts(inputs, args), size=size, **_caller(request)
        )
    vectors = await _unless_disconnected(request, job.run())

    def write() -> bytes:
        is_base64 = args.encoding_format == "base64"  # which is how msgspec writes bytes
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": vector if is_base64 else _floats(vector),
            }
            for index, vector in enumerate(client.pooling.shorten(vectors, args.dimensions))
        ]
        return msgspec.json.encode({"object": "list", "model": name, "data": data} | _usage(job))

    # Base64 is written some hundred times as fast as numbers.
    work = sum(map(len, vectors)) // (100 if args.encoding_format == "base64" else 1)
    body = await client.thread_pools.run_unless_small(work, write)
    return Response(body, media_type="application/json")


@router.post("/v1/rerank", openapi_extra=openapi_body(_RerankRequest))
@router.post("/v2/rerank", include_in_schema=False)  # Cohere's newer clients
@router.post("/rerank", include_in_schema=False)
async def rerank(request: Request) -> Response:
    async with parsed_body(request, partial(_parse, request, _RerankRequest)) as (args, size):
        name, client, _ = requested_model(request, "score")
        texts = [each if isinstance(each, str) else each.text for each in args.documents]
        pairs = client.pooling.pairs([(args.query, text) for text in texts], args)
        job = await client.admit_pooling(pairs, size=size, **_caller(request))
    outputs = await _unless_disconnected(request, job.run())
    scores = [struct.unpack("<f", output)[0] for output in outputs]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: args.top_n or None]
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": texts[index]}} if args.return_documents else {})
        for index in best
    ]
    head = {"id": f"rerank-{request.state.request_id}", "model": name}
    return json_response(head | {"results": results} | _usage(job))


def _parse(request: Request, kind: type[T], raw: Json) -> T:
    own = set(kind.__struct_fields__)
    for name in raw.keys() & _UNSUPPORTED.keys():
        if raw[name] not in _UNSUPPORTED[name]:
            raise RequestError("This server does not support it.", name)
    aliases = {alias: name for alias, name in _ALIASES.items() if alias in raw and name in own}
    for alias, name in aliases.items():
        if raw.setdefault(name, raw[alias]) != raw[alias]:
            raise RequestError(f"It contradicts {name}.", alias)
    known = own | _IGNORED | _UNSUPPORTED.keys() | aliases.keys()
    request.app.state.unknown_fields.log(raw.keys() - known)
    return checked(raw, kind)


def _caller(request: Request) -> Json:
    state = request.state
    return {"request_id": state.request_id, "priority": state.priority, "max_tokens": MAX_TOKENS}


def _floats(vector: bytes) -> msgspec.Raw:
    """Encoded at once, so that only one vector at a time is held as Python's floats."""
    return msgspec.Raw(msgspec.json.encode(memoryview(vector).cast("f").tolist()))


def _usage(job: PoolingJob) -> Json:
    return {"usage": {"prompt_tokens": job.tokens, "total_tokens": job.tokens}}


async def _unless_disconnected(request: Request, work: Awaitable[list[bytes]]) -> list[bytes]:
    """The body has been read, so the next message says that the client has left."""
    task, left = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, left], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise HTTPException(499, "The client has left.")
        return task.result()
    finally:
        task.cancel()
        left.cancel()
