"""A turn in Anthropic's form, as messages."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from chitu.frontend.errors import RequestError, checked
from chitu.frontend.messages import Content, Part, result_text, text_of, tool_call
from chitu.server.anthropic.tools import Definition
from chitu.text.conversation import Message, Tool
from chitu.text.formats import to_json

_NEEDED = {"thinking": ("thinking",), "tool_use": ("id", "name"), "tool_result": ("tool_use_id",)}
_RECORDS = ("redacted_thinking", "mcp_tool_listing", "fallback")


class _ChangedTool(Struct):
    name: str | None = None
    definition: Definition | None = None


class _Result(Struct):
    content: Content


class _Block(Part):
    """Any of the kinds: each hosted tool brings more, so they can't be a tagged union."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None
    tool: _ChangedTool | None = None

    def __post_init__(self) -> None:
        for name in _NEEDED.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"A `{self.type}` block needs `{name}`")

    @property
    def is_providers(self) -> bool:
        """Whether it records another provider's own work, which its turn's text sums up."""
        return self.type in _RECORDS or self.type.endswith(("_tool_use", "_tool_result"))

    def part(self) -> Part:
        if self.type == "compaction":  # a summary, which stands for turns that the client dropped
            return Part("text", str(self.content or ""))
        if self.type in ("tool_addition", "tool_removal") and self.tool:
            name = (self.tool.definition or self.tool).name
            state = "now" if self.type == "tool_addition" else "no longer"
            return Part("text", f"[The tool {name} is {state} available.]" if name else "")
        return self

    def result(self, undescribed: dict[str, Tool]) -> Message:
        try:
            content = checked({"content": self.content}, _Result).content
        except RequestError as error:
            raise RequestError(f"In a tool's result: {error}", "messages") from None
        if isinstance(content, list):
            content = [_described(part, undescribed) for part in content]
        text = ("Error: " if self.is_error else "") + result_text(content, "messages")
        return Message(role="tool", content=text, tool_call_id=self.tool_use_id)


def _described(part: Part, undescribed: dict[str, Tool]) -> Part:
    """A deferred tool is shown where it is found. At the prompt's start it would void the cache."""
    if part.type == "tool_reference" and (tool := undescribed.pop(part.tool_name or "", None)):
        return Part("text", f"You can now call this tool: {to_json(msgspec.to_builtins(tool))}")
    return part


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]

    def definitions(self) -> Iterator[Definition]:
        for block in [] if isinstance(self.content, str) else self.content:
            if block.type == "tool_addition" and block.tool and block.tool.definition:
                yield block.tool.definition

    def messages(self, undescribed: dict[str, Tool]) -> Iterator[Message]:
        """Results become messages of their own, and take the tools that they describe."""
        if isinstance(self.content, str):
            yield Message(role=self.role, content=self.content)
            return
        blocks = [block for block in self.content if not block.is_providers]
        results = [block.result(undescribed) for block in blocks if block.type == "tool_result"]
        yield from results
        if results and len(results) == len(blocks):
            return
        # Agents put some of what their tools read, such as a PDF, beside the results.
        read = result_text if results else text_of
        parts = [block.part() for block in blocks if block.type not in _NEEDED]
        thoughts = [block.thinking or "" for block in blocks if block.type == "thinking"]
        yield Message(
            role=self.role,
            content=read(parts, "messages"),
            reasoning_content="\n".join(thoughts) or None,
            tool_calls=[
                tool_call(block.id or "", block.name or "", block.input, "messages")
                for block in blocks
                if block.type == "tool_use"
            ],
        )
