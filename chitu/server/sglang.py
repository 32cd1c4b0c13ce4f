"""POST /generate, as SGLang has it."""

from functools import partial
from typing import Annotated, ClassVar, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field, structs

from chitu.frontend.errors import RequestError, checked
from chitu.frontend.generation import Generation
from chitu.frontend.params import SamplingParams
from chitu.frontend.prompts import Prompt
from chitu.protocol.messages import Logprob
from chitu.server.errors import describe
from chitu.server.fields import Dialect, Route, Salt, joint_salt
from chitu.server.generating import Json, ParsedRequest, as_batch, generate
from chitu.server.quota import MAX_CHOICES
from chitu.server.response import DONE, data_frame
from chitu.text.conversation import Event, join

router = APIRouter()

T = TypeVar("T")
_ForEachPrompt = Annotated[list[T], Meta(max_length=MAX_CHOICES)]


class _Generate(Struct, kw_only=True):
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
        prompts = as_batch(self.input_ids or [] if self.text is None else self.text, "input_ids")
        if len(prompts) > MAX_CHOICES:
            raise RequestError(f"There must be at most {MAX_CHOICES} prompts.", "prompt")

        def each(value: T | list[T], param: str) -> list[T]:
            if isinstance(value, list) and len(value) != len(prompts):
                raise RequestError("A list needs an entry for each prompt.", param)
            return value if isinstance(value, list) else [value] * len(prompts)

        stated = self.sampling_params
        params = (
            [self._params(request, entry) for entry in stated]
            if isinstance(stated, list)
            else self._params(request, stated)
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

    def _params(self, request: Request, stated: Json) -> SamplingParams:
        fields = _SAMPLING.vet(request, stated)
        alternatives = self.top_logprobs_num if self.return_logprob else None
        fields["logprobs"] = alternatives
        fields["prompt_logprobs"] = alternatives if self.logprob_start_len >= 0 else None
        return checked({"max_tokens": 128} | fields, SamplingParams)


_DIALECT = Dialect(Route.GENERATE, _Generate)
_SAMPLING = Dialect(Route.SAMPLING_PARAMS, SamplingParams)


@router.post("/generate", openapi_extra=_DIALECT.openapi)
async def native_generate(request: Request) -> Response:
    return await generate(request, _read)


def _read(request: Request, stated: Json) -> ParsedRequest:
    asked = checked(_DIALECT.vet(request, stated), _Generate)
    return ParsedRequest(
        prompts=asked.prompts(request),
        reply=partial(_Reply, asked=asked),
        stream=asked.stream,
        name=asked.rid,
    )


class _Reply:
    """Each chunk of a stream holds all of its choice so far."""

    repeats: ClassVar[bool] = True

    def __init__(self, generation: Generation, asked: _Generate) -> None:
        self._generation = generation
        self._asked = asked
        self._is_list = asked.is_batch or generation.jobs[0].params.n > 1
        self._so_far: dict[int, Event] = {}

    def whole(self, choices: list[Event]) -> bytes:
        results = [msgspec.Raw(msgspec.json.encode(self._result(each))) for each in choices]
        return msgspec.json.encode(results[0] if results and not self._is_list else results)

    def step(self, events: list[Event]) -> bytes:
        return b"".join([data_frame(self._result(self._extend(event))) for event in events])

    def end(self) -> bytes:
        return DONE

    def error(self, error: Exception) -> bytes:
        _, body = describe(error)
        return data_frame(body) + DONE

    def _extend(self, event: Event) -> Event:
        self._so_far[event.index] = (
            event if event.first else join([self._so_far[event.index], event])
        )
        return self._so_far[event.index]

    def _result(self, choice: Event) -> Json:
        prompt, asked = self._generation.job_of(choice).tokens, self._asked
        meta: Json = {
            "id": self._generation.id,
            "finish_reason": _finish_reason(choice),
            "prompt_tokens": len(prompt),
            "completion_tokens": len(choice.token_ids),
            "cached_tokens": choice.cached_tokens,
        }
        if asked.return_logprob:
            start = asked.logprob_start_len if asked.logprob_start_len >= 0 else len(prompt)
            # Nothing predicts the first token, so it has no logprob.
            meta |= self._logprobs("input", prompt[start:], [None, *choice.prompt_logprobs][start:])
            meta |= self._logprobs("output", choice.token_ids, [*choice.logprobs])
        result = {"text": choice.text, "output_ids": choice.token_ids, "meta_info": meta}
        return result | {"index": choice.index} if self._is_list else result

    def _logprobs(self, side: str, tokens: list[int], logprobs: list[Logprob | None]) -> Json:
        def entry(token: int, value: float | None) -> tuple[float | None, int, str | None]:
            with_text = self._asked.return_text_in_logprobs
            return value, token, self._generation.tokenizer.label(token) if with_text else None

        values = [logprob.value if logprob else None for logprob in logprobs]
        columns: Json = {f"{side}_token_logprobs": list(map(entry, tokens, values))}
        if self._asked.top_logprobs_num:
            columns[f"{side}_top_logprobs"] = [
                [entry(*pair) for pair in logprob.top] if logprob else None for logprob in logprobs
            ]
        return columns


def _finish_reason(choice: Event) -> Json | None:
    if choice.finish_reason == "length":
        return {"type": "length", "length": len(choice.token_ids)}
    return {"type": "stop", "matched": choice.stop_reason} if choice.finish_reason else None
