"""Chat messages in OpenAI's form, which both the server and the LLM class take."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from chitu.client.errors import RequestError
from chitu.text import conversation


class _Part(Struct):
    type: str
    text: str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class Chat(Struct, kw_only=True):
    """The fields of a chat request that make its prompt."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> conversation.Conversation:
        return conversation.Conversation(
            messages=[_message(message) for message in self.messages],
            add_generation_prompt=self.add_generation_prompt,
            template_kwargs=self.chat_template_kwargs or {},
        )


def _message(message: _Message) -> conversation.Message:
    content = message.content or ""
    return conversation.Message(
        role="system" if message.role == "developer" else message.role,
        content=content if isinstance(content, str) else "\n".join(map(_text, content)),
        name=message.name,
        reasoning_content=message.reasoning_content,
        tool_calls=[_tool_call(call) for call in message.tool_calls or []],
        tool_call_id=message.tool_call_id,
    )


def _text(part: _Part) -> str:
    if part.type != "text" or part.text is None:
        raise RequestError(
            f"Only text is supported, and a {part.type!r} part has none.", "messages"
        )
    return part.text


def _tool_call(call: _ToolCall) -> conversation.ToolCall:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):  # OpenAI's form; templates expect a mapping
        try:
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
        except (ValueError, RecursionError):
            raise RequestError("A tool call's arguments must be an object.", "messages") from None
    function = conversation.Function(call.function.name, arguments)
    return conversation.ToolCall(id=call.id or "", function=function)
