"""A request in Anthropic's form, as a conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from chitu.client.errors import RequestError
from chitu.client.messages import Content, Effort, text_of, thinking_kwargs, tool_call
from chitu.client.params import Stop
from chitu.client.tools import offer
from chitu.text.conversation import Conversation, Message, Tool, Toolbox


class _Text(Struct, tag="text"):
    text: str


class _Thinking(Struct, tag="thinking"):
    thinking: str


class _RedactedThinking(Struct, tag="redacted_thinking"):
    """From a turn that another provider answered, and readable only there."""


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: Content = None
    is_error: bool | None = None


class _Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Text | _Thinking | _RedactedThinking | _ToolUse | _ToolResult]

    def messages(self) -> Iterator[Message]:
        """A turn holds the results of calls, which here are messages of their own."""
        blocks = [_Text(self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        for result in results:
            text = ("Error: " if result.is_error else "") + text_of(result.content, "messages")
            yield Message(role="tool", content=text, tool_call_id=result.tool_use_id)
        if len(results) < len(blocks) or not blocks:
            thoughts = [block.thinking for block in blocks if isinstance(block, _Thinking)]
            yield Message(
                role=self.role,
                content="\n".join(block.text for block in blocks if isinstance(block, _Text)),
                reasoning_content="\n".join(thoughts) or None,
                tool_calls=[
                    tool_call(block.id, block.name, block.input, "messages")
                    for block in blocks
                    if isinstance(block, _ToolUse)
                ],
            )


class _Tool(Struct):
    name: str
    type: Literal["custom"] | None = None  # the others run on Anthropic's servers
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Struct, frozen=True):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _ThinkingSwitch(Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"


class _OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct, frozen=True):
    format: _OutputFormat | None = None
    effort: Effort | None = None


class Prompt(Struct, kw_only=True):
    """The fields that counting takes too."""

    messages: Annotated[list[_Turn], Meta(min_length=1)]
    system: Content = None
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSwitch = _ThinkingSwitch()
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def conversation(self) -> Conversation:
        messages = [message for turn in self.messages for message in turn.messages()]
        if system := text_of(self.system, "system"):
            messages.insert(0, Message(role="system", content=system))
        kwargs = thinking_kwargs(self.thinking.type != "disabled")
        if self.output_config.effort:
            kwargs["reasoning_effort"] = self.output_config.effort
        return Conversation(
            messages=messages,
            toolbox=self._toolbox(),
            continue_final_message=messages[-1].role == "assistant",
            template_kwargs=kwargs | self.chat_template_kwargs,
        )

    def _toolbox(self) -> Toolbox:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("A name goes with the type `tool`, and no other.", "tool_choice")
        tools = [
            Tool(name=t.name, description=t.description, parameters=t.input_schema, strict=t.strict)
            for t in self.tools
        ]
        mode = choice.type if choice.type in ("none", "auto") else "required"
        if choice.name is not None:
            return offer(tools, mode, [choice.name], parallel=False)
        return offer(tools, mode, None, parallel=not choice.disable_parallel_tool_use)


class MessagesRequest(Prompt, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    stop_sequences: Annotated[list[Stop], Meta(max_length=64)] | None = None
    stream: bool = False
