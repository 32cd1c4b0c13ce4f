"""Other engines' native APIs: SGLang's /generate, and vLLM's /tokenize and /detokenize."""

from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field, structs

from chitu.frontend.client import Client, Generation
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.prompts import Prompt
from chitu.frontend.request import Chat, SamplingParams
from chitu.protocol.messages import TokenLogprob
from chitu.server.body import Json
from chitu.server.errors import describe_error
from chitu.server.fields import FieldMap, Route, Salt, joint_salt
from chitu.server.serving import (
    MAX_CHOICES,
    SSE_DONE,
    ParsedRequest,
    generate,
    serve_with_tokenizer,
    split_prompts,
    sse_data,
)
from chitu.text.conversation import Event, join

router = APIRouter()

T = TypeVar("T")
_ForEachPrompt = Annotated[list[T], Meta(max_length=MAX_CHOICES)]


class _GenerateRequest(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: Json | _ForEachPrompt[Json] = field(default_factory=dict)
    cache_salt: Salt | _ForEachPrompt[Salt | None] | None = None
    extra_key: Salt | _ForEachPrompt[Salt | None] | None = None
    rid: Annotated[str, Meta(max_length=256)] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1  # -1 scores none of the prompt
    top_logprobs_num: Annotated[int, Meta(ge=0, le=20)] = 0
    return_text_in_logprobs: bool = False

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or list in map(type, self.input_ids or ())

    def prompts(self, request: Request) -> list[tuple[Prompt, SamplingParams]]:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Send either text or input_ids.")
        prompts = split_prompts(
            self.input_ids or [] if self.text is None else self.text, "input_ids"
        )
        if len(prompts) > MAX_CHOICES:
            raise RequestError(f"There must be at most {MAX_CHOICES} prompts.", "prompt")

        def each(value: T | list[T], param: str) -> list[T]:
            if isinstance(value, list) and len(value) != len(prompts):
                raise RequestError("A list needs an entry for each prompt.", param)
            return value if isinstance(value, list) else [value] * len(prompts)

        raw = self.sampling_params
        params = (
            [self._params(request, entry) for entry in raw]
            if isinstance(raw, list)
            else self._params(request, raw)
        )
        salts = zip(
            each(self.cache_salt, "cache_salt"), each(self.extra_key, "extra_key"), strict=True
        )
        return [
            (prompt, structs.replace(one, cache_salt=joint_salt(one.cache_salt, *more)))
            for prompt, one, more in zip(
                prompts, each(params, "sampling_params"), salts, strict=True
            )
        ]

    def _params(self, request: Request, raw: Json) -> SamplingParams:
        fields = _SAMPLING_FIELDS.normalize(request, raw)
        alternatives = self.top_logprobs_num if self.return_logprob else None
        fields["logprobs"] = alternatives
        fields["prompt_logprobs"] = alternatives if self.logprob_start_len >= 0 else None
        return checked({"max_tokens": 128} | fields, SamplingParams)


_FIELDS = FieldMap(Route.GENERATE, _GenerateRequest)
_SAMPLING_FIELDS = FieldMap(Route.SAMPLING_PARAMS, SamplingParams)


@router.post("/generate", openapi_extra=_FIELDS.openapi)
async def native_generate(request: Request) -> Response:
    return await generate(request, _parse)


def _parse(request: Request, raw: Json) -> ParsedRequest:
    args = checked(_FIELDS.normalize(request, raw), _GenerateRequest)
    return ParsedRequest(
        prompts=args.prompts(request),
        reply=partial(_GenerateReply, args=args),
        stream=args.stream,
        request_id=args.rid,
    )


class _GenerateReply:
    """Each chunk of a stream holds all of its choice so far."""

    is_cumulative: ClassVar[bool] = True

    def __init__(self, generation: Generation, args: _GenerateRequest) -> None:
        self._generation = generation
        self._args = args
        self._is_list = args.is_batch or generation.prompts[0].params.n > 1
        self._so_far: dict[int, Event] = {}

    def whole(self, choices: list[Event]) -> bytes:
        results = [msgspec.Raw(msgspec.json.encode(self._result(each))) for each in choices]
        return msgspec.json.encode(results[0] if results and not self._is_list else results)

    def step(self, events: list[Event]) -> bytes:
        return b"".join([sse_data(self._result(self._extend(event))) for event in events])

    def end(self) -> bytes:
        return SSE_DONE

    def error(self, error: Exception) -> bytes:
        _, body = describe_error(error)
        return sse_data(body) + SSE_DONE

    def _extend(self, event: Event) -> Event:
        self._so_far[event.index] = (
            event if event.first else join([self._so_far[event.index], event])
        )
        return self._so_far[event.index]

    def _result(self, choice: Event) -> Json:
        prompt, args = self._generation.prompt_of(choice).tokens, self._args
        meta: Json = {
            "id": self._generation.id,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(prompt),
            "completion_tokens": len(choice.token_ids),
            "cached_tokens": choice.cached_tokens,
        }
        if args.return_logprob:
            start = args.logprob_start_len if args.logprob_start_len >= 0 else len(prompt)
            # Nothing predicts the first token, so it has no logprob.
            meta |= self._logprobs("input", prompt[start:], [None, *choice.prompt_logprobs][start:])
            meta |= self._logprobs("output", choice.token_ids, [*choice.logprobs])
        result = {"text": choice.text, "output_ids": choice.token_ids, "meta_info": meta}
        return result | {"index": choice.index} if self._is_list else result

    def _logprobs(
        self, prefix: str, tokens: list[int], logprobs: list[TokenLogprob | None]
    ) -> Json:
        def entry(token: int, value: float | None) -> tuple[float | None, int, str | None]:
            with_text = self._args.return_text_in_logprobs
            return value, token, self._generation.tokenizer.label(token) if with_text else None

        values = [logprob.value if logprob else None for logprob in logprobs]
        columns: Json = {f"{prefix}_token_logprobs": list(map(entry, tokens, values))}
        if self._args.top_logprobs_num:
            columns[f"{prefix}_top_logprobs"] = [
                [entry(*pair) for pair in logprob.top] if logprob else None for logprob in logprobs
            ]
        return columns


def _finish_reason(choice: Event) -> Json | None:
    if choice.finish_reason == "length":
        return {"type": "length", "length": len(choice.token_ids)}
    return {"type": "stop", "matched": choice.stop_reason} if choice.finish_reason else None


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
