"""Sends a generation over HTTP, whole or streamed, in any dialect."""

import asyncio
import uuid
from functools import partial
from typing import ClassVar, Protocol

import msgspec
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from chitu.frontend.client import SMALL, Lanes
from chitu.frontend.generation import Generation
from chitu.text.conversation import Event

DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_TOKEN_BYTES, _LOGPROB_BYTES = 4, 32  # in a reply, roughly


class Reply(Protocol):
    """How a dialect writes one generation: as a JSON body, or as server-sent events."""

    repeats: ClassVar[bool]  # whether each chunk holds all that came before it

    def whole(self, choices: list[Event]) -> bytes: ...
    def step(self, events: list[Event]) -> bytes: ...
    def end(self) -> bytes: ...
    def error(self, error: Exception) -> bytes: ...


class GenerationResponse(Response):
    """Runs the generation while it sends it, and aborts it if the client hangs up."""

    def __init__(self, generation: Generation, reply: Reply, lanes: Lanes, *, stream: bool) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._stream = stream
        self._lanes = lanes
        asked = [(job.params.logprobs, job.params.prompt_logprobs) for job in generation.jobs]
        counts = [count for pair in asked for count in pair if count is not None]
        self._bytes_per_token = _LOGPROB_BYTES * (1 + max(counts)) if counts else _TOKEN_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_hang_up(receive))
        try:
            with self._generation:
                if self._stream:
                    await self._send_stream(send)
                else:
                    choices = await self._generation.whole()
                    write = partial(self._reply.whole, choices)
                    body = await self._lanes.run_unless_small(self._size(choices), write)
                    await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()

    def _size(self, events: list[Event]) -> int:
        """Roughly, in bytes. A long prompt's echo or logprobs take seconds to write."""
        repeats = self._reply.repeats
        tokens = self._generation.usage.completion_tokens if repeats else 0
        for event in events:
            tokens += len(event.token_ids)
            if event.first or repeats:
                tokens += len(self._generation.job_of(event).tokens)
        return tokens * self._bytes_per_token

    async def _abort_on_hang_up(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._generation.abort()

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            # The path of every token: one write per step, and no task or timer.
            async for events in self._generation.steps():
                if (size := self._size(events)) <= SMALL:
                    data = self._reply.step(events)
                else:
                    data = await self._lanes.run(size, partial(self._reply.step, events))
                await send(_body(data, more=True))
            last = self._reply.end()
        except Exception as error:  # the status has gone out, so the stream must carry the error
            last = self._reply.error(error)
        await send(_body(last, more=False))


def data_frame(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def fresh_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def _body(data: bytes, *, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
