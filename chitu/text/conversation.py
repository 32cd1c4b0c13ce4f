"""The one form of a chat. Every API dialect converts to it, and the chat template reads it."""

from typing import Any, Literal

from msgspec import Struct, field


class Function(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]


class ToolCall(Struct, frozen=True, kw_only=True, tag="function"):
    id: str
    function: Function


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Its fields have the names that chat templates use, and only those set are shown to them."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    add_generation_prompt: bool = True
    template_kwargs: dict[str, Any] = field(default_factory=dict)
