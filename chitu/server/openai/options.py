"""The request fields that chat and completions share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from chitu.client.errors import RequestError, checked
from chitu.client.params import SamplingParams

Alternatives = Annotated[int, Meta(ge=0, le=20)]

# An unknown field is passed over. These are known to change the answer and are not supported,
# so each is refused unless it is empty or has one of the values listed, which ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": (),
    "tool_choice": ("none", "auto"),
    "functions": (),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "modalities": (["text"],),
    "audio": (),
    "suffix": (),
    "best_of": (1,),
    "use_beam_search": (),
    "chat_template": (),
    "continue_final_message": (),
    "include_stop_str_in_output": (),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "prompt_logprobs": (),
}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class Options(Struct, kw_only=True):
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    stop_with_eos: bool | None = None
    conversation_id: Annotated[str, Meta(max_length=256)] | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling_params(self, fields: dict[str, Any], **translated: object) -> SamplingParams:
        """`translated` has the fields whose name or meaning differs in SamplingParams."""
        if self.stop_with_eos is not None:
            if fields.get("ignore_eos") is self.stop_with_eos:
                raise RequestError("It contradicts ignore_eos.", "stop_with_eos")
            translated["ignore_eos"] = not self.stop_with_eos
        return checked(fields | translated, SamplingParams)


def refuse_unsupported(fields: dict[str, Any], *also: str) -> None:
    for name in (*_UNSUPPORTED, *also):
        if fields.get(name) and fields[name] not in _UNSUPPORTED.get(name, ()):
            raise RequestError("This server does not support it.", name)
