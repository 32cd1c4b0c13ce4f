"""A tool in Anthropic's form."""

from typing import Any

from msgspec import Struct

from chitu.text.conversation import Tool


class Definition(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether it runs on Anthropic's servers, or has a schema that only their models know."""
        return self.type not in (None, "custom") and self.input_schema is None

    def tool(self) -> Tool:
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )
