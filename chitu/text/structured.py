"""The shapes that a caller may demand of a reply's text."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct


class StructuredOutputsParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Exactly one shape is set. Their names are vLLM's."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Sequence[str], Meta(min_length=1)] | None = None
    grammar: str | None = None  # Lark or GBNF
    strict: bool = False  # an object in `json` gets no keys beyond those that its schema lists

    def __post_init__(self) -> None:
        given = (self.json, self.regex, self.choice, self.grammar)
        if sum(each is not None for each in given) + bool(self.json_object) != 1:
            raise ValueError("Set exactly one of json, json_object, regex, choice and grammar")
