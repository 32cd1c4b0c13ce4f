"""The path that all APIs share: parse the body, admit the request, and send or stream the reply.

An API supplies a function that turns the body into a `ParsedRequest`, and a `ReplyWriter`.
"""

import asyncio
import logging
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from itertools import islice
from typing import Any, ClassVar, Protocol, TypeVar

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from chitu.frontend.admission import AdmittedPrompt
from chitu.frontend.client import SMALL, Client, Generation, TextThreadPools
from chitu.frontend.errors import RequestError, UnavailableError
from chitu.frontend.models import ServedModel, ServedModels
from chitu.frontend.prompts import Prompt
from chitu.frontend.request import SamplingParams
from chitu.protocol import messages
from chitu.server.body import Json, decode_fields
from chitu.text.conversation import Event, Kind, OutputPiece

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_CHOICES = 1024  # prompts times n
# The engine reads these between two steps, in about a tenth of a second.
MAX_TOKENS = 2**20
_MAX_GRAMMAR_CHARACTERS = 2**24
_MAX_LOGPROBS = 2**20  # held in memory at once, at over 100 bytes each

SSE_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
_TOKEN_BYTES, _LOGPROB_BYTES = 4, 32  # in a reply, roughly


class ReplyWriter(Protocol):
    """How an API writes one generation: as a JSON body, or as server-sent events."""

    is_cumulative: ClassVar[bool]  # whether each chunk holds all that came before it

    def whole(self, choices: list[Event]) -> bytes: ...
    def step(self, events: list[Event]) -> bytes: ...
    def end(self) -> bytes: ...
    def error(self, error: Exception) -> bytes: ...


class ParsedRequest(Struct, kw_only=True):
    """A validated request, in the form that is common to all APIs."""

    prompts: Sequence[tuple[Prompt, SamplingParams]]
    reply: Callable[[Generation], ReplyWriter]
    stream: bool
    request_id: str | None = None  # overrides the x-request-id header


async def generate(request: Request, parse: Callable[[Request, Json], ParsedRequest]) -> Response:
    """Serves a generation request. For a large body, `parse` is called on another thread."""
    async with parsed_body(request, partial(parse, request)) as (parsed, size):
        return await admit(request, parsed, size)


async def admit(request: Request, parsed: ParsedRequest, size: int) -> Response:
    """`size` is the request's size in bytes, which selects the thread pool that tokenizes it."""
    name, client, adapter = requested_model(request, "generate")
    quota = _RequestQuota(sum(params.n for _, params in parsed.prompts), stream=parsed.stream)
    generation = await client.admit(
        parsed.prompts,
        request_id=parsed.request_id or request.state.request_id,
        priority=request.state.priority,
        owner=request.state.owner,
        size=size,
        check=quota.charge,
        adapters=[adapter] * len(parsed.prompts),
        model=name,
    )
    reply = parsed.reply(generation)
    return _GenerationResponse(generation, reply, client.thread_pools, stream=parsed.stream)


async def serve_with_tokenizer(
    request: Request, handle: Callable[[Client, Json], Json], task: messages.Task | None = None
) -> Response:
    """Serves a request that needs the tokenizer but not the engine, on a worker thread."""
    async with parsed_body(request, dict) as (raw, size):
        client = requested_model(request, task).client
        waits = bool(client.ready.images and raw.get("messages"))  # they may hold images
        body = await client.thread_pools.run(
            size, lambda: msgspec.json.encode(handle(client, raw)), waits=waits
        )
    return Response(body, media_type="application/json")


@asynccontextmanager
async def parsed_body(
    request: Request, parse: Callable[[Json], T]
) -> AsyncGenerator[tuple[T, int], None]:
    """Yields `parse(fields)` and the body's size. Its memory is accounted for until the exit."""
    thread_pools, state = ready_models(request).thread_pools, request.scope["state"]

    def decode_and_parse(data: bytes) -> T:
        fields = decode_fields(data)
        state["model"] = fields.get("model")  # for `requested_model`
        return parse(fields)

    # Authentication has already received it if it had to look for the key there.
    body = state.get("body") or await request.app.state.bodies.receive(request, state["owner"])
    with closing(body):
        async with body.read() as data:
            parsed = await thread_pools.run_unless_small(len(data), lambda: decode_and_parse(data))
            data = b""
            yield parsed, body.size


def ready_models(request: Request) -> ServedModels:
    """Raises UnavailableError while the models load, and after an engine has failed."""
    models: ServedModels | None = request.app.state.models
    if models is None:
        raise UnavailableError("The model is still loading.")
    models.check_alive()
    return models


def requested_model(request: Request, task: messages.Task | None = None) -> ServedModel:
    """The one that the body names. `parsed_body` has read it."""
    return ready_models(request).find(request.state.model, task)


def split_prompts(prompt: str | list[Any], param: str) -> list[str | list[int]]:
    """The prompts in a field that holds a text, a list of token ids, or a list of either."""
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("A list holds either token ids or prompts, not both.", param)
    return [prompt] if kinds <= {int} else prompt


class _RequestQuota:
    """Limits on a whole request, since its choices multiply what is harmless in one.

    It is charged prompt by prompt, so that a request is refused before all of it is tokenized.
    """

    def __init__(self, choices: int, *, stream: bool) -> None:
        if choices > MAX_CHOICES:
            raise RequestError(f"The prompts times n must be at most {MAX_CHOICES}.", "prompt")
        self._is_single, self._stream = choices == 1, stream
        self._tokens = self._grammar = self._logprobs = 0

    def charge(self, prompt: AdmittedPrompt) -> None:
        n, request = len(prompt.requests), prompt.requests[0]
        if request.prompt_logprobs is not None:
            self._logprobs += n * len(prompt.tokens) * (1 + request.prompt_logprobs)
        if not self._is_single:  # for a single choice, the context length bounds these
            self._tokens += n * _tokens_in(request)
            self._grammar += n * len(request.grammar or "")
            if request.logprobs is not None and not self._stream:
                self._logprobs += n * request.max_tokens * (1 + request.logprobs)
        for total, limit, what in (
            (self._tokens, MAX_TOKENS, "prompt tokens and tokens in fields such as logit_bias"),
            (self._grammar, _MAX_GRAMMAR_CHARACTERS, "characters of grammar"),
            (self._logprobs, _MAX_LOGPROBS, "logprobs, each alternative counted"),
        ):
            if total > limit:
                raise RequestError(
                    f"The choices of one request may have {limit:,} {what}, and these would have "
                    "more. Lower n or max_tokens, or split the request."
                )


def _tokens_in(request: messages.Request) -> int:
    sampling, budget = request.sampling, request.reasoning_budget
    lists = (request.prompt, sampling.logit_bias, sampling.allowed_tokens, *sampling.bad_words)
    return sum(map(len, lists)) + (len(budget.texts) if budget else 0)


class _GenerationResponse(Response):
    """Runs the generation while it sends it, and aborts it if the client disconnects."""

    def __init__(
        self,
        generation: Generation,
        reply: ReplyWriter,
        thread_pools: TextThreadPools,
        *,
        stream: bool,
    ) -> None:
        super().__init__()
        self._generation = generation
        self._reply = reply
        self._stream = stream
        self._thread_pools = thread_pools
        requested = [
            (prompt.params.logprobs, prompt.params.prompt_logprobs) for prompt in generation.prompts
        ]
        counts = [count for pair in requested for count in pair if count is not None]
        self._bytes_per_token = _LOGPROB_BYTES * (1 + max(counts)) if counts else _TOKEN_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            with self._generation:
                if self._stream:
                    await self._send_stream(send)
                else:
                    choices = await self._generation.whole()
                    write = partial(self._reply.whole, choices)
                    body = await self._thread_pools.run_unless_small(self._size(choices), write)
                    await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()

    def _size(self, events: list[Event]) -> int:
        """Estimates the reply's bytes. A long prompt's echo or logprobs take seconds to write."""
        is_cumulative = self._reply.is_cumulative
        tokens = self._generation.usage.completion_tokens if is_cumulative else 0
        for event in events:
            tokens += len(event.token_ids)
            if event.first or is_cumulative:
                tokens += len(self._generation.prompt_of(event).tokens)
        return tokens * self._bytes_per_token

    async def _abort_on_disconnect(self, receive: Receive) -> None:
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
                    data = await self._thread_pools.run(size, partial(self._reply.step, events))
                await send(_body_message(data, more=True))
            last = self._reply.end()
        except Exception as error:  # the status has gone out, so the stream must carry the error
            last = self._reply.error(error)
        await send(_body_message(last, more=False))


def _body_message(data: bytes, *, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


class ContentBlock(Struct):
    index: int
    id: str
    head: OutputPiece  # its first piece, which gives its kind
    parts: list[str]

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(ABC):
    """One choice as a list of blocks, each of which is opened, extended and closed by events.

    Anthropic's Messages and OpenAI's Responses have this shape. The non-streamed body is what
    the stream's events add up to.
    """

    id_prefixes: ClassVar[dict[Kind, str]]
    is_cumulative: ClassVar[bool] = False

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.blocks: list[ContentBlock] = []
        self.last: Event | None = None  # once the choice has finished

    @abstractmethod
    def body(self) -> Json:
        """The reply so far."""

    @abstractmethod
    def on_start(self) -> list[Json]: ...

    @abstractmethod
    def on_block_start(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def on_block_delta(self, block: ContentBlock, text: str) -> Json | None: ...

    @abstractmethod
    def on_block_stop(self, block: ContentBlock) -> list[Json]: ...

    @abstractmethod
    def on_finish(self) -> list[Json]: ...

    @abstractmethod
    def on_error(self, error: Exception) -> list[Json]: ...

    def id_prefix(self, head: OutputPiece) -> str:
        return self.id_prefixes[head.kind]

    def whole(self, choices: list[Event]) -> bytes:
        self.step(choices)
        return msgspec.json.encode(self.body())

    def step(self, events: list[Event]) -> bytes:
        return b"".join([self.frame(each) for event in events for each in self._advance(event)])

    def end(self) -> bytes:
        return b"".join(map(self.frame, self.on_finish()))

    def error(self, error: Exception) -> bytes:
        return b"".join(map(self.frame, self.on_error(error)))

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))

    def _advance(self, event: Event) -> Iterator[Json]:
        blocks = self.blocks
        if event.first:
            yield from self.on_start()
        for piece in event.pieces:
            if not (blocks and piece.continues(blocks[-1].head)):
                if blocks:
                    yield from self.on_block_stop(blocks[-1])
                block_id = random_id(self.id_prefix(piece))
                blocks.append(ContentBlock(len(blocks), block_id, piece, []))
                yield from self.on_block_start(blocks[-1])
            if piece.text:
                blocks[-1].parts.append(piece.text)
                if delta := self.on_block_delta(blocks[-1], piece.text):
                    yield delta
        if event.finish_reason:
            self.last = event
            if blocks:
                yield from self.on_block_stop(blocks[-1])


def sse_data(data: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def random_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


class WarnOnce:
    """Logs `message` once for each name that clients send, up to a limit."""

    _MAX_NAMES = 256
    _MAX_LENGTH = 64  # characters of each

    def __init__(self, message: str) -> None:
        self._message = message
        self._seen: set[str] = set()

    def log(self, names: Iterable[str]) -> None:
        for name in islice(names, self._MAX_NAMES):
            if len(self._seen) == self._MAX_NAMES:
                return
            if (name := name[: self._MAX_LENGTH]) not in self._seen:
                self._seen.add(name)
                is_last = len(self._seen) == self._MAX_NAMES
                suffix = " No more of these are logged." if is_last else ""
                logger.warning(self._message + suffix, name)
