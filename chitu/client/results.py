"""What the LLM class returns, in the shapes that vLLM's users know."""

from collections.abc import Sequence
from dataclasses import dataclass

from chitu.client.admission import Job
from chitu.protocol import messages
from chitu.text.events import Event
from chitu.text.tokenizer import Tokenizer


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


def by_token(
    tokenizer: Tokenizer,
    tokens: Sequence[int],
    logprobs: Sequence[messages.Logprob],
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


def request_output(job: Job, choices: list[Event], tokenizer: Tokenizer) -> RequestOutput:
    scored = job.params.logprobs is not None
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
        request_id=str(job.requests[0].id),
        prompt=job.text,
        prompt_token_ids=job.tokens,
        prompt_logprobs=None
        if job.params.prompt_logprobs is None
        else [None, *by_token(tokenizer, job.tokens[1:], choices[0].prompt_logprobs)],
        num_cached_tokens=choices[0].cached_tokens,
        outputs=outputs,
    )
