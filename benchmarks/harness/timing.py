"""Times one streamed request."""

import asyncio
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from harness.wire import Endpoint, Reply


class Timing(NamedTuple):
    """Counts are the server's own, as a chunk may hold any number of tokens."""

    arrivals: list[float]  # of the chunks with tokens, in seconds since the request was sent
    latency: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int

    @property
    def tpot(self) -> float | None:
        if self.output_tokens < 2 or self.arrivals[-1] == self.arrivals[0]:
            return None
        return (self.arrivals[-1] - self.arrivals[0]) / (self.output_tokens - 1)

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


class _Delta(msgspec.Struct):
    role: str | None = None
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_tokens(self) -> bool:
        """A token may have no text. But some servers open or close a reply with an empty chunk."""
        delta = self.delta or _Delta()
        said = delta.content or delta.reasoning_content or delta.reasoning or delta.tool_calls
        return bool(self.text or said or not (delta.role or self.finish_reason))


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


async def time_request(
    endpoint: Endpoint, route: str, body: dict[str, Any], timeout: float
) -> Timing | str:
    """Or why it failed."""
    try:
        async with asyncio.timeout(timeout):
            reply = await endpoint.exchange(route, body)
    except OSError as error:
        return str(error) or f"no whole reply in {timeout:g} s"
    if reply.status != 200:
        return reply.refusal
    try:
        return _read(reply)
    except (msgspec.DecodeError, UnicodeError) as error:
        return f"a chunk is not in OpenAI's form: {error}"


def _read(reply: Reply) -> Timing | str:
    arrivals, usage, finished = [], None, None
    for at, data in reply.events():
        if data in (b"", b"[DONE]"):
            continue
        chunk = msgspec.json.decode(data, type=_Chunk)
        if error := chunk.error:
            return f"in mid-stream: {error.get('message') if isinstance(error, dict) else error}"
        usage, choices = chunk.usage or usage, chunk.choices or []
        if finished is None and any(choice.has_tokens for choice in choices):
            arrivals.append(at)
        if any(choice.finish_reason for choice in choices):
            finished = at
    if finished is None:
        return "the stream ended with no finish_reason"
    if not usage:
        return "the stream had no usage: the server must honour stream_options.include_usage"
    cached = (usage.prompt_tokens_details or _Details()).cached_tokens or 0
    counts = usage.prompt_tokens, cached, usage.completion_tokens
    return Timing(arrivals or [finished], finished, *counts)
