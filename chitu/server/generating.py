"""What the routes of every dialect share on the way in."""

from collections.abc import Mapping, Sequence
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
    """With the request's priority and id. The body may give it another `name`."""
    if sum(params.n for _, params in prompts) > MAX_CHOICES:
        raise RequestError(f"The prompts times n must be at most {MAX_CHOICES}.", "prompt")
    return await ready_client(request).admit(
        prompts,
        request_id=name or getattr(request.state, "request_id", None),
        priority=getattr(request.state, "priority", 1),
    )


def as_batch(prompt: str | list[Any], param: str) -> list[str | list[int]]:
    """A text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("A list holds either token ids or prompts, not both.", param)
    return [prompt] if kinds <= {int} else prompt


def sole_structure(fields: Json, structure: Json) -> Json:
    """For a dialect's own spelling of `structured_outputs`, which must not hide the other."""
    if fields.get("structured_outputs"):
        raise RequestError("The request has another schema or grammar.", "structured_outputs")
    return structure


def refuse_unsupported(fields: Json, unsupported: Mapping[str, tuple[object, ...]]) -> None:
    """An unknown field is passed over, but these are known to change the answer.

    Each is refused unless it is empty or has one of the values listed, which ask for nothing.
    """
    for name, harmless in unsupported.items():
        if fields.get(name) and fields[name] not in harmless:
            raise RequestError("This server does not support it.", name)
