"""What the routes of every dialect share on the way in."""

from collections.abc import Sequence
from typing import Any

from starlette.requests import Request

from chitu.client.errors import RequestError
from chitu.client.generation import Generation
from chitu.client.params import SamplingParams
from chitu.client.prompts import Prompt
from chitu.server.incoming import ready_client

Json = dict[str, Any]

MAX_CHOICES = 1024  # prompts times n


async def admit(
    request: Request, prompts: Sequence[tuple[Prompt, SamplingParams]], name: str | None = None
) -> Generation:
    """With the request's owner, priority and id. The body may give it another `name`."""
    if sum(params.n for _, params in prompts) > MAX_CHOICES:
        raise RequestError(f"The prompts times n must be at most {MAX_CHOICES}.", "prompt")
    return await ready_client(request).admit(
        prompts,
        request_id=name or request.state.request_id,
        priority=request.state.priority,
        owner=request.state.owner,
    )


def as_batch(prompt: str | list[Any], param: str) -> list[str | list[int]]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("A list holds either token ids or prompts, not both.", param)
    return [prompt] if kinds <= {int} else prompt
