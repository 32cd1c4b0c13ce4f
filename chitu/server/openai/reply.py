"""What chat and completions share in a reply: the envelope, usage and the framing of a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import msgspec

from chitu.frontend.generation import Generation
from chitu.frontend.results import by_token
from chitu.server.errors import describe
from chitu.server.generating import Json
from chitu.server.openai.options import Options
from chitu.server.response import DONE, data_frame
from chitu.text.conversation import Event


class OpenAIReply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    repeats: ClassVar[bool] = False

    def __init__(self, generation: Generation, options: Options) -> None:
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
        return b"".join([data_frame(self.envelope([event])) for event in events])

    def end(self) -> bytes:
        usage = data_frame(self.envelope([]) | self._usage()) if self.options.include_usage else b""
        return usage + DONE

    def error(self, error: Exception) -> bytes:
        _, body = describe(error)
        return data_frame(body) + DONE

    def prompt_logprobs(self, event: Event) -> Json:
        """vLLM's field, if it was asked for. Nothing predicts the first token."""
        if (most := self.options.prompt_logprobs) is None:
            return {}
        tokenizer, tokens = self.generation.tokenizer, self.generation.job_of(event).tokens
        entries = by_token(tokenizer, tokens[1:], event.prompt_logprobs, most)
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
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            }
        }
