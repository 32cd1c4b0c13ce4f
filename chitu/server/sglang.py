"""POST /generate, as SGLang has it."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field

from chitu.client.errors import RequestError, checked
from chitu.client.generation import Generation
from chitu.client.params import SamplingParams
from chitu.client.prompts import Prompt
from chitu.protocol.messages import Logprob
from chitu.server.errors import describe
from chitu.server.generating import Json, admit, as_batch, refuse_unsupported, sole_structure
from chitu.server.incoming import json_fields, ready_client
from chitu.server.openai.options import NOT_ELSEWHERE
from chitu.server.openapi import documented
from chitu.server.response import DONE, GenerationResponse, data_frame
from chitu.text.events import Event, join

router = APIRouter()

_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_STRUCTURES = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
_UNSUPPORTED: dict[str, tuple[object, ...]] = dict.fromkeys(
    (
        *("image_data", "audio_data", "video_data", "input_embeds", "lora_path"),
        *("session_params", "token_ids_logprob", "custom_logit_processor", "return_hidden_states"),
        *("structural_tag", "stop_regex", "no_stop_trim", "custom_params"),
    ),
    (),
)


class _Generate(Struct, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = field(default_factory=dict)
    rid: Annotated[str, Meta(max_length=256)] | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1  # -1 scores none of the prompt
    top_logprobs_num: Annotated[int, Meta(ge=0, le=20)] = 0
    return_text_in_logprobs: bool = False

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or list in map(type, self.input_ids or ())

    def prompts(self) -> list[tuple[Prompt, SamplingParams]]:
        if (self.text is None) == (self.input_ids is None):
            raise RequestError("Send either text or input_ids.")
        prompts = as_batch(self.input_ids or [] if self.text is None else self.text, "input_ids")
        if isinstance(self.sampling_params, dict):
            params = self._params(self.sampling_params)
            return [(prompt, params) for prompt in prompts]
        if len(self.sampling_params) != len(prompts):
            raise RequestError("A list needs an entry for each prompt.", "sampling_params")
        return list(zip(prompts, map(self._params, self.sampling_params), strict=True))

    def _params(self, stated: Json) -> SamplingParams:
        refuse_unsupported(stated, NOT_ELSEWHERE | _UNSUPPORTED)
        fields = {_RENAMED.get(key, key): v for key, v in stated.items() if v is not None}
        if structure := {ours: fields[key] for key, ours in _STRUCTURES.items() if key in fields}:
            fields["structured_outputs"] = sole_structure(fields, structure)
        alternatives = self.top_logprobs_num if self.return_logprob else None
        fields["logprobs"] = alternatives
        fields["prompt_logprobs"] = alternatives if self.logprob_start_len >= 0 else None
        return checked({"max_tokens": 128} | fields, SamplingParams)


@router.post("/generate", openapi_extra=documented(_Generate))
async def generate(request: Request) -> Response:
    ready_client(request)
    fields = await json_fields(request)
    refuse_unsupported(fields, _UNSUPPORTED)
    asked = checked(fields, _Generate)
    generation = await admit(request, asked.prompts(), asked.rid)
    return GenerationResponse(generation, _Reply(generation, asked), stream=asked.stream)


class _Reply:
    """Each chunk of a stream holds all of its choice so far."""

    def __init__(self, generation: Generation, asked: _Generate) -> None:
        self._generation = generation
        self._asked = asked
        self._is_list = asked.is_batch or generation.jobs[0].params.n > 1
        self._so_far: dict[int, Event] = {}

    def whole(self, choices: list[Event]) -> bytes:
        results = [self._result(choice) for choice in choices]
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
