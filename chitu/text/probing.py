"""A template shows what it supports by what it makes of small chats."""

from contextlib import suppress
from typing import Protocol

from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Function, Message, Tool, ToolCall

_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
_CALL = ToolCall(id="probe0000", function=Function("probe_tool", {"probe_key": "probe_value"}))

QUESTION = Message(role="user", content="?")
TOOL = Tool(name="probe_tool", description="A probe.", parameters=_PARAMETERS)
CALLED = Message(role="assistant", content="", tool_calls=[_CALL])
RESULT = Message(role="tool", content="probe_result", tool_call_id="probe0000")


class Renderer(Protocol):
    """A chat template, or an encoder in its place, which knows what form of arguments it needs."""

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str: ...


def probe(template: Renderer, conversation: Conversation, *, quote: bool = False) -> str:
    """The prompt, which is empty if the template refuses."""
    with suppress(ChituError):
        return template.render(conversation, quote_arguments=quote)
    return ""
