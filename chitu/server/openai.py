"""OpenAI's API, with vLLM's extra fields: /v1/chat/completions, /v1/completions and /v1/models."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from chitu.frontend.admission import AdmittedPrompt
from chitu.frontend.client import Generation
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.models import ServedModel
from chitu.frontend.prompts import Verbatim
from chitu.frontend.request import Chat, Count, SamplingParams
from chitu.frontend.results import by_token
from chitu.protocol.messages import TokenLogprob
from chitu.server.body import Json
from chitu.server.errors import describe_error
from chitu.server.fields import FieldMap, Route
from chitu.server.serving import (
    SSE_DONE,
    ParsedRequest,
    generate,
    random_id,
    ready_models,
    split_prompts,
    sse_data,
)
from chitu.text.conversation import Event, OutputPiece
from chitu.text.tokenizer import Detokenizer

router = APIRouter()

_TopLogprobs = Annotated[int, Meta(ge=0, le=20)]

_LogprobEntry = tuple[int, int, TokenLogprob | None]  # token, text offset, logprob


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Options(Struct, kw_only=True):
    """The fields that chat and completions share, beyond the sampling parameters."""

    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    prompt_logprobs: _TopLogprobs | None = None
    conversation_id: Annotated[str, Meta(max_length=256)] | None = None

    def check(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("A stream has no place for them.", "prompt_logprobs")

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class _ChatOptions(_Options, kw_only=True):
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0


class _CompletionOptions(_Options, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _TopLogprobs | None = None
    suffix: str | None = None

    def check(self) -> None:
        super().check()
        if self.echo and self.suffix:
            raise RequestError("A prompt that has a suffix can't be echoed.", "echo")


_CHAT_FIELDS = FieldMap(Route.CHAT, SamplingParams, _ChatOptions, Chat)


_COMPLETION_FIELDS = FieldMap(Route.COMPLETIONS, SamplingParams, _CompletionOptions)


@router.post("/v1/chat/completions", openapi_extra=_CHAT_FIELDS.openapi)
async def chat(request: Request) -> Response:
    return await generate(request, _parse_chat)


def _parse_chat(request: Request, raw: Json) -> ParsedRequest:
    fields = _CHAT_FIELDS.normalize(request, raw)
    options = checked(fields, _ChatOptions)
    options.check()
    logprobs = options.top_logprobs if options.logprobs or options.top_logprobs else None
    translated = {"max_tokens": options.max_tokens, "logprobs": logprobs}
    params = checked(fields | translated, SamplingParams)
    args = checked(fields, Chat)
    request.app.state.hosted_tools.log(args.hosted_tools)
    return ParsedRequest(
        prompts=[(args.conversation(), params)],
        reply=partial(_ChatReply, options=options),
        stream=options.stream,
        request_id=options.conversation_id,
    )


@router.post("/v1/completions", openapi_extra=_COMPLETION_FIELDS.openapi)
async def complete(request: Request) -> Response:
    return await generate(request, _parse_completion)


def _parse_completion(request: Request, raw: Json) -> ParsedRequest:
    fields = _COMPLETION_FIELDS.normalize(request, raw)
    options = checked(fields, _CompletionOptions)
    options.check()
    counts = (options.prompt_logprobs, options.logprobs if options.echo else None)
    translated = {"prompt_logprobs": max((n for n in counts if n is not None), default=None)}
    params = checked(fields | translated, SamplingParams)
    prompts = split_prompts(options.prompt, "prompt")
    if not options.add_special_tokens:
        prompts = [Verbatim(each) if isinstance(each, str) else each for each in prompts]
    return ParsedRequest(
        prompts=[(each, params) for each in prompts],
        reply=partial(_CompletionReply, options=options),
        stream=options.stream,
        request_id=options.conversation_id,
    )


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    cards = [_model_card(request, target) for target in ready_models(request).listed()]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}")  # a Hub id has a slash
async def retrieve_model(name: str, request: Request) -> dict[str, Any]:
    models = ready_models(request)
    if name not in models.targets:
        raise models.unknown(name)
    return _model_card(request, models.targets[name])


def _model_card(request: Request, target: ServedModel) -> dict[str, Any]:
    return {
        "id": target.name,
        "object": "model",
        "created": request.app.state.created,
        "owned_by": "chitu",
        "max_model_len": target.client.ready.max_seq_len,
        "task": target.client.ready.task,
        "parent": target.client.model if target.adapter else None,
        "supports_images": target.client.supports_images,
        "supports_thinking": target.client.supports_thinking,
    }


class _OpenAIReply(ABC):
    """What chat and completions share: the envelope, the usage and the framing of a stream."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    is_cumulative: ClassVar[bool] = False

    def __init__(self, generation: Generation, options: _Options) -> None:
        self.generation = generation
        self.options = options
        self.with_ids = options.return_token_ids or not generation.tokenizer.has_text
        self._head: Json = {
            "id": options.conversation_id or f"{self.id_prefix}-{generation.id}",
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
            "model": generation.model,
        }

    @abstractmethod
    def content(self, event: Event) -> Json:
        """The fields of a choice that are the route's own: its text and its logprobs."""

    def envelope(self, events: list[Event]) -> Json:
        choices: Iterable[object] = map(self._choice, events)
        if len(events) > 1:  # all at once, they would take more memory, and hold the GIL for long
            choices = (msgspec.Raw(msgspec.json.encode(choice)) for choice in choices)
        return {**self._head, "choices": list(choices)}

    def whole(self, choices: list[Event]) -> bytes:
        return msgspec.json.encode(self.envelope(choices) | self._usage())

    def step(self, events: list[Event]) -> bytes:
        # A chunk for each choice, since many clients read only `choices[0]`.
        return b"".join([sse_data(self.envelope([event])) for event in events])

    def end(self) -> bytes:
        usage = sse_data(self.envelope([]) | self._usage()) if self.options.include_usage else b""
        return usage + SSE_DONE

    def error(self, error: Exception) -> bytes:
        _, body = describe_error(error)
        return sse_data(body) + SSE_DONE

    def prompt_logprobs(self, event: Event) -> Json:
        """vLLM's field, if it was asked for. Nothing predicts the first token."""
        if (top_k := self.options.prompt_logprobs) is None:
            return {}
        tokenizer, tokens = self.generation.tokenizer, self.generation.prompt_of(event).tokens
        entries = by_token(tokenizer, tokens[1:], event.prompt_logprobs, top_k)
        return {"prompt_logprobs": [None, *entries]}

    def _choice(self, event: Event) -> Json:
        choice = {"index": event.index, **self.content(event), "finish_reason": event.finish_reason}
        if event.stop_reason is not None:
            choice["stop_reason"] = event.stop_reason
        if self.with_ids:
            choice["token_ids"] = event.token_ids
        return choice

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "completion_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
                "completion_tokens_details": {
                    "reasoning_tokens": usage.reasoning_tokens,
                    "accepted_prediction_tokens": usage.accepted_drafts,
                },
            }
        }


class _ChatReply(_OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, event: Event) -> Json:
        # When tools are offered, clients expect null in place of an empty text.
        message: Json = {"content": None if self.generation.prompts[0].layout.calls else ""}
        if event.first:
            message["role"] = "assistant"
        for piece in event.pieces:
            if piece.kind == "call":
                message.setdefault("tool_calls", []).append(self._call(piece))
            else:
                key = "content" if piece.kind == "text" else "reasoning_content"
                message[key] = (message.get(key) or "") + piece.text
        logprobs = {"content": self._logprobs(event)} if event.logprobs else None
        return {"delta" if self.options.stream else "message": message, "logprobs": logprobs}

    def envelope(self, events: list[Event]) -> Json:
        envelope = super().envelope(events)
        if events and events[0].first:
            envelope |= self.prompt_logprobs(events[0])
            if self.with_ids:
                envelope["prompt_token_ids"] = self.generation.prompt_of(events[0]).tokens
        return envelope

    def _call(self, piece: OutputPiece) -> Json:
        position = {"index": piece.call} if self.options.stream else {}
        if not piece.name:
            return position | {"function": {"arguments": piece.text}}
        function = {"name": piece.name, "arguments": piece.text}
        return position | {"id": random_id("call"), "type": "function", "function": function}

    def _logprobs(self, event: Event) -> list[Json]:
        tokenizer = self.generation.tokenizer

        def entry(token: int, value: float) -> Json:
            data = list(tokenizer.token_bytes(token))
            return {"token": tokenizer.label(token), "logprob": value, "bytes": data}

        return [
            entry(token, logprob.value) | {"top_logprobs": [entry(*pair) for pair in logprob.top]}
            for token, logprob in zip(event.token_ids, event.logprobs, strict=True)
        ]


class _CompletionReply(_OpenAIReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    options: _CompletionOptions

    def __init__(self, generation: Generation, options: _CompletionOptions) -> None:
        super().__init__(generation, options)
        self._echoed: dict[int, int] = {}  # characters of prompt before each choice's own text

    def content(self, event: Event) -> Json:
        content: Json = {"text": event.text, "logprobs": None} | self.prompt_logprobs(event)
        rows: list[_LogprobEntry] = []
        if event.first and self.with_ids:
            content["prompt_token_ids"] = self.generation.prompt_of(event).tokens
        if event.first and self.options.echo:
            prompt = self.generation.prompt_of(event)
            text, offsets = self._echo(prompt)
            content["text"] = text + event.text
            self._echoed[event.index] = len(text)
            # Nothing predicts the first token, so it has no logprob.
            rows += zip(prompt.tokens, offsets, [None, *event.prompt_logprobs], strict=False)
        if self.options.logprobs is not None:
            offsets = [self._echoed.get(event.index, 0) + offset for offset in event.offsets]
            rows += zip(event.token_ids, offsets, event.logprobs, strict=True)
            content["logprobs"] = self._columns(rows)
        return content

    def _echo(self, prompt: AdmittedPrompt) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens begins."""
        detokenizer = Detokenizer(self.generation.tokenizer)
        pieces = [detokenizer.feed(token) for token in prompt.tokens]
        decoded = "".join(pieces) + detokenizer.flush()
        text = decoded if prompt.text is None else prompt.text
        added = len(decoded) - len(text)  # a BOS that the tokenizer put before the client's text
        starts = accumulate(map(len, pieces[:-1]), initial=0)
        return text, [max(start - added, 0) for start in starts]

    def _columns(self, rows: list[_LogprobEntry]) -> Json:
        label = self.generation.tokenizer.label

        def top(token: int, logprob: TokenLogprob) -> dict[str, float]:
            """The alternatives, and the token itself even when it is not among them."""
            pairs = [*logprob.top[: self.options.logprobs], (token, logprob.value)]
            return {label(each): value for each, value in pairs}

        return {
            "tokens": [label(token) for token, _, _ in rows],
            "text_offset": [offset for _, offset, _ in rows],
            "token_logprobs": [logprob.value if logprob else None for _, _, logprob in rows],
            "top_logprobs": [
                top(token, logprob) if logprob else None for token, _, logprob in rows
            ],
        }
