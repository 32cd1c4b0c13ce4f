"""What the routes of every dialect share on the way in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from chitu.frontend.errors import RequestError
from chitu.frontend.generation import Generation
from chitu.frontend.params import SamplingParams
from chitu.frontend.prompts import Prompt
from chitu.server.incoming import parsed_body, ready_client
from chitu.server.quota import Quota
from chitu.server.response import GenerationResponse, Reply

Json = dict[str, Any]


class ParsedRequest(Struct, kw_only=True):
    """What a dialect makes of a request's body."""

    prompts: Sequence[tuple[Prompt, SamplingParams]]
    reply: Callable[[Generation], Reply]
    stream: bool
    name: str | None = None  # in place of the request's id


async def generate(request: Request, read: Callable[[Request, Json], ParsedRequest]) -> Response:
    """For a large body, `read` is called on another thread."""
    async with parsed_body(request, partial(read, request)) as (parsed, size):
        return await admit(request, parsed, size)


async def admit(request: Request, parsed: ParsedRequest, size: int) -> Response:
    """`size` is the bytes that it was made of, which choose its lane."""
    client = ready_client(request)
    quota = Quota(sum(params.n for _, params in parsed.prompts), stream=parsed.stream)
    generation = await client.admit(
        parsed.prompts,
        request_id=parsed.name or request.state.request_id,
        priority=request.state.priority,
        owner=request.state.owner,
        size=size,
        check=quota.charge,
    )
    reply = parsed.reply(generation)
    return GenerationResponse(generation, reply, client.lanes, stream=parsed.stream)


def as_batch(prompt: str | list[Any], param: str) -> list[str | list[int]]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("A list holds either token ids or prompts, not both.", param)
    return [prompt] if kinds <= {int} else prompt
