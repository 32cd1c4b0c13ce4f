"""What the LLM class takes and returns, in the shapes that vLLM's users know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NotRequired, TypedDict, TypeVar

from msgspec import Struct, structs

from chitu.compat.translation import plain
from chitu.frontend.admission import AdmittedPrompt
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import SamplingParams
from chitu.protocol import messages
from chitu.text.conversation import Event
from chitu.text.tokenizer import Tokenizer

T = TypeVar("T")

# vLLM's other arguments of generate and chat: the values that are harmless, and the alternative.
_UNSUPPORTED_ARGUMENTS: dict[str, tuple[tuple[str, ...], str]] = {
    "chat_template": ((), "Give the template's file to LLM, as chat_template."),
    "chat_template_content_format": (("auto", "string"), "A template gets content as text."),
    "mm_processor_kwargs": ((), "Resize the images, or set infer.max_image_tokens."),
    "prompt_token_ids": ((), "Give the ids as prompts."),
    "priority": ((), "Put the prompts in the order that they should start in."),
    "tokenization_kwargs": ((), "Use truncate_prompt_tokens, or give token ids."),
}


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # the text that the ids came from, which is not read
    cache_salt: NotRequired[str]


class _Prompt(Struct):
    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    cache_salt: str | None = None


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a new token outside the alternatives that were asked for
    decoded_token: str


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str
    reasoning_content: str
    tool_calls: list[FunctionCall]
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None  # by token id: the chosen one and the alternatives
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool = True  # vLLM also has results of requests that are under way


@dataclass(frozen=True)
class LoRARequest:
    """An adapter by its folder or Hub id. Its files are read once for each such value."""

    lora_name: str
    lora_int_id: int
    lora_path: str


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, kw_only=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    prompt_token_ids: list[int]
    outputs: T
    finished: bool = True


def by_token(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    logprobs: Sequence[messages.TokenLogprob],
    most: int | None = None,
) -> list[dict[int, Logprob]]:
    """For each token: itself, and then its alternatives, or at `most` so many."""
    return [
        {token: Logprob(logprob.value, logprob.rank, tokenizer.label(token))}
        | {
            other: Logprob(value, rank, tokenizer.label(other))
            for rank, (other, value) in enumerate(logprob.top[:most], 1)
        }
        for token, logprob in zip(tokens, logprobs, strict=True)
    ]


def request_output(
    prompt: AdmittedPrompt, choices: list[Event], tokenizer: Tokenizer
) -> RequestOutput:
    scored = prompt.params.logprobs is not None
    outputs = [
        CompletionOutput(
            index=index,
            text=choice.text,
            reasoning_content=choice.reasoning,
            tool_calls=[FunctionCall(call.name, call.text) for call in choice.calls],
            token_ids=choice.token_ids,
            logprobs=by_token(tokenizer, choice.token_ids, choice.logprobs) if scored else None,
            cumulative_logprob=sum(each.value for each in choice.logprobs) if scored else None,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )
        for index, choice in enumerate(choices)
    ]
    return RequestOutput(
        request_id=str(prompt.requests[0].id),
        prompt=prompt.text,
        prompt_token_ids=prompt.tokens,
        prompt_logprobs=None
        if prompt.params.prompt_logprobs is None
        else [None, *by_token(tokenizer, prompt.tokens[1:], choices[0].prompt_logprobs)],
        num_cached_tokens=choices[0].cached_tokens,
        outputs=outputs,
    )


def check_other_arguments(arguments: Mapping[str, Any]) -> None:
    for name, value in plain(arguments).items():
        if name not in _UNSUPPORTED_ARGUMENTS:
            raise TypeError(f"There is no argument {name!r}.")
        neutral, instead = _UNSUPPORTED_ARGUMENTS[name]
        if value is not None and value not in neutral:
            raise RequestError(f"It is not supported. {instead}", name)


def prompt_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [plain(prompts)]
    batch: list[Any] = plain(list(prompts))
    return [batch] if batch and isinstance(batch[0], int | float) else batch


def conversation_batch(messages: Any) -> list[Any]:
    if isinstance(messages, str | Mapping):
        raise RequestError("It must be a list of messages, or a list of such lists.", "messages")
    batch: list[Any] = plain(list(messages))
    return batch if batch and not isinstance(batch[0], Mapping) else [batch]


def params_for(count: int, given: Any) -> list[SamplingParams]:
    """Copies, which the caller can't change under a running request."""
    if given is None or isinstance(given, SamplingParams):
        return [_copy(given or SamplingParams())] * count
    if isinstance(given, Mapping) or not hasattr(given, "__iter__"):
        raise RequestError("It must be a SamplingParams, or a list of them.", "sampling_params")
    if len(params := list(map(_copy, given))) != count:
        raise RequestError(f"There are {count} prompts but {len(params)} params.")
    return params


def read_prompt(prompt: Any, params: SamplingParams) -> tuple[str | list[int], SamplingParams]:
    if isinstance(prompt, str):
        return prompt, params
    fields = prompt if isinstance(prompt, Mapping) else {"prompt_token_ids": _listed(prompt)}
    given = checked(fields, _Prompt)
    content = given.prompt if given.prompt_token_ids is None else given.prompt_token_ids
    if content is None or fields.keys() - _Prompt.__struct_fields__:
        raise RequestError(
            "A mapping holds `prompt` or `prompt_token_ids`, and perhaps `cache_salt`.", "prompt"
        )
    if given.cache_salt and params.cache_salt not in (None, given.cache_salt):
        raise RequestError("The prompt's differs from that of its params.", "cache_salt")
    return content, structs.replace(params, cache_salt=given.cache_salt or params.cache_salt)


def _listed(ids: Any) -> Any:
    return list(ids) if hasattr(ids, "__iter__") else ids


def _copy(params: Any) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise RequestError("Each must be a SamplingParams.", "sampling_params")
    return SamplingParams(**plain(structs.asdict(params)))
