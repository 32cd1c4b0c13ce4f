"""The request fields that chat and completions share."""

from typing import Annotated

from msgspec import Meta, Struct

from chitu.frontend.errors import RequestError

Alternatives = Annotated[int, Meta(ge=0, le=20)]


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Struct, kw_only=True):
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    prompt_logprobs: Alternatives | None = None
    conversation_id: Annotated[str, Meta(max_length=256)] | None = None

    def check(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("A stream has no place for them.", "prompt_logprobs")

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)
