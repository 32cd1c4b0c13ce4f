"""The request fields that chat and completions share."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from chitu.client.errors import RequestError, checked
from chitu.client.params import SamplingParams
from chitu.server.generating import Json, refuse_unsupported

Alternatives = Annotated[int, Meta(ge=0, le=20)]

_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "functions": (),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "suffix": (),
    "best_of": (1,),
    "use_beam_search": (),
    "chat_template": (),
    "guided_whitespace_pattern": (),
    "structural_tag": (),
    "include_stop_str_in_output": (),
    "truncate_prompt_tokens": (),
    "allowed_token_ids": (),
    "bad_words": (),
    "prompt_logprobs": (),
}
# For the dialects that take chat's sampling fields, but spell a schema in their own way,
# and logprobs too if they have them.
NOT_ELSEWHERE = _UNSUPPORTED | dict.fromkeys(
    ("response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()
)
NOT_ELSEWHERE |= {"logprobs": (), "top_logprobs": ()}


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _JsonSchema(Struct):
    schema: dict[str, Any]


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None

    def structure(self) -> Json:
        if self.type != "json_schema":
            return {"json_object": self.type == "json_object"}
        if self.json_schema is None:
            raise RequestError("It has no json_schema.", "response_format")
        return {"json": self.json_schema.schema}


class Options(Struct, kw_only=True):
    stream: bool = False
    stream_options: _StreamOptions | None = None
    return_token_ids: bool = False
    stop_with_eos: bool | None = None
    conversation_id: Annotated[str, Meta(max_length=256)] | None = None

    response_format: _ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling_params(self, fields: Json, **translated: object) -> SamplingParams:
        """`translated` has the fields whose name or meaning differs in SamplingParams."""
        refuse_unsupported(fields, _UNSUPPORTED)
        if self.stop_with_eos is not None:
            if fields.get("ignore_eos") is self.stop_with_eos:
                raise RequestError("It contradicts ignore_eos.", "stop_with_eos")
            translated["ignore_eos"] = not self.stop_with_eos
        translated["structured_outputs"] = self._structure(fields.get("structured_outputs", {}))
        return checked(fields | translated, SamplingParams)

    def _structure(self, stated: object) -> object:
        """`structured_outputs`, under whichever of its names it came."""
        if not isinstance(stated, dict):
            return stated  # for the check to refuse
        spellings = {
            "structured_outputs": stated,
            "response_format": self.response_format.structure() if self.response_format else {},
            "guided_json": {"json": self.guided_json},
            "guided_regex": {"regex": self.guided_regex or None},
            "guided_choice": {"choice": self.guided_choice or None},
            "guided_grammar": {"grammar": self.guided_grammar or None},
        }
        asked = {
            name: kept
            for name, spelling in spellings.items()
            if (kept := {key: v for key, v in spelling.items() if v is not None and v is not False})
        }
        if len(asked) > 1:
            first, second, *_ = asked
            raise RequestError(f"It can't be combined with {second}.", first)
        return next(iter(asked.values()), None)
