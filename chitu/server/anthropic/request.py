"""A request in Anthropic's form, as a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from chitu.frontend.errors import RequestError
from chitu.frontend.messages import Content, Effort, offer, text_of, thinking_kwargs
from chitu.frontend.params import Stop
from chitu.server.anthropic.tools import Definition
from chitu.server.anthropic.turns import Turn
from chitu.text.conversation import Conversation, Message, ToolConfig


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

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: Content = None
    tools: list[Definition] = field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSwitch = _ThinkingSwitch()
    output_config: _OutputConfig = _OutputConfig()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def conversation(self) -> Conversation:
        deferred = {t.name: t.tool() for t in self.tools if t.defer_loading and not t.is_hosted}
        undescribed = dict(deferred)
        messages = [message for turn in self.messages for message in turn.messages(undescribed)]
        described = frozenset(deferred.keys() - undescribed.keys())
        if system := text_of(self.system, "system"):
            messages.insert(0, Message(role="system", content=system))
        kwargs = thinking_kwargs(self.thinking.type != "disabled")
        if self.output_config.effort:
            kwargs["reasoning_effort"] = self.output_config.effort
        return Conversation(
            messages=messages,
            tool_config=structs.replace(self._tool_config(), described=described),
            continue_final_message=messages[-1].role == "assistant",
            template_kwargs=kwargs | self.chat_template_kwargs,
        )

    def hosted_types(self) -> list[str]:
        return [tool.type for tool in self._defined() if tool.type and tool.is_hosted]

    def _defined(self) -> list[Definition]:
        """A later definition of a name replaces an earlier one."""
        added = {tool.name: tool for turn in self.messages for tool in turn.definitions()}
        return [*(tool for tool in self.tools if tool.name not in added), *added.values()]

    def _tool_config(self) -> ToolConfig:
        choice, defined = self.tool_choice, self._defined()
        if (choice.type == "tool") != (choice.name is not None):
            raise RequestError("A name goes with the type `tool`, and no other.", "tool_choice")
        if any(tool.is_hosted and tool.name == choice.name for tool in defined):
            raise RequestError("It names a hosted tool, which can't run here.", "tool_choice")
        tools = [tool.tool() for tool in defined if not tool.is_hosted]
        mode = choice.type if choice.type in ("none", "auto") else "required"
        if choice.name is not None:
            return offer(tools, mode, [choice.name], parallel=False)
        return offer(tools, mode, None, parallel=not choice.disable_parallel_tool_use)


class MessagesRequest(Prompt, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    stop_sequences: Annotated[list[Stop], Meta(max_length=64)] | None = None
    stream: bool = False
