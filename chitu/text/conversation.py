"""The one form of a chat. Every API dialect converts to it, and the chat template reads it."""

from typing import Any, Literal

from msgspec import Struct, field

Document = dict[str, str | int | float]  # templates mostly read `text`, and some a `title`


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

    @property
    def is_untrusted(self) -> bool:
        """Whether its words come from neither the application nor the model."""
        return self.role in ("user", "tool")


class Tool(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema; None: it takes no arguments
    strict: bool | None = None  # even a call that the model chose to make must fit the schema


class Toolbox(Struct, frozen=True, kw_only=True):
    """The tools on offer, and how the reply may use them."""

    tools: tuple[Tool, ...] = ()
    required: tuple[Tool, ...] = ()  # if there are any, the reply must call one of them
    allowed: tuple[Tool, ...] = ()  # if there are any, it may call no other
    parallel: bool = True  # whether it may make several calls
    described: frozenset[str] = frozenset()  # in a message, so that the prompt need not list them

    @property
    def listed(self) -> tuple[Tool, ...]:
        return tuple(tool for tool in self.tools if tool.name not in self.described)

    @property
    def enforced(self) -> bool:
        """Whether calls need a grammar."""
        return bool(self.required or self.allowed) or any(tool.strict for tool in self.tools)


class Conversation(Struct, frozen=True, kw_only=True):
    messages: list[Message]
    toolbox: Toolbox = Toolbox()
    documents: list[Document] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
