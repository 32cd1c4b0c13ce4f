"""A request to the Responses API, as a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from chitu.client.errors import RequestError
from chitu.client.messages import Content, Effort, effort_kwargs, text_of, tool_call
from chitu.client.tools import Mode, offer
from chitu.text.conversation import Conversation, Message, Tool, Toolbox


class _Item(Struct):
    """Any of the kinds: `type` may be left out, so they can't be a tagged union."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    summary: Content = None
    call_id: str = ""
    name: str | None = None
    arguments: str | None = None
    output: Content = None

    def message(self) -> Message:
        match self.type:
            case "message" if self.role:
                role = "system" if self.role == "developer" else self.role
                return Message(role=role, content=text_of(self.content, "input"))
            case "reasoning":
                thought = text_of(self.content or self.summary, "input")
                return Message(role="assistant", content="", reasoning_content=thought)
            case "function_call" if self.name:
                call = tool_call(self.call_id, self.name, self.arguments, "input")
                return Message(role="assistant", content="", tool_calls=[call])
            case "function_call_output":
                result = text_of(self.output, "input")
                return Message(role="tool", content=result, tool_call_id=self.call_id)
        raise RequestError("A message needs a role, and a function call a name.", "input")


class _Tool(Struct):
    type: Literal["function"]  # the others run on OpenAI's servers
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _NamedTool(Struct):
    type: Literal["function"]
    name: str


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class _Text(Struct, frozen=True):
    format: _Format | None = None


class _Reasoning(Struct, frozen=True):
    effort: Effort | None = None


class ResponsesRequest(Struct, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    tools: list[_Tool] = field(default_factory=list)
    tool_choice: Mode | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    stream: bool = False
    # Reasoning comes in the clear, and so there is none to encrypt.
    include: list[Literal["reasoning.encrypted_content"]] | None = None
    metadata: dict[str, str] | None = None

    def conversation(self) -> Conversation:
        items = (
            self.input if isinstance(self.input, list) else [_Item("message", "user", self.input)]
        )
        messages = [Message(role="system", content=self.instructions)] if self.instructions else []
        for message in (item.message() for item in items):
            if messages and messages[-1].role == message.role == "assistant":
                message = _one_turn(messages.pop(), message)
            messages.append(message)
        return Conversation(
            messages=messages,
            toolbox=self._toolbox(),
            template_kwargs=effort_kwargs(self.reasoning.effort) | self.chat_template_kwargs,
        )

    def _toolbox(self) -> Toolbox:
        tools = [
            Tool(name=t.name, description=t.description, parameters=t.parameters, strict=t.strict)
            for t in self.tools
        ]
        if isinstance(self.tool_choice, _NamedTool):
            return offer(tools, "required", [self.tool_choice.name], parallel=False)
        return offer(tools, self.tool_choice, None, parallel=self.parallel_tool_calls)


def _one_turn(earlier: Message, later: Message) -> Message:
    """The API lists a turn's reasoning, text and calls as items, and templates want them whole."""
    thoughts = filter(None, (earlier.reasoning_content, later.reasoning_content))
    return structs.replace(
        earlier,
        content="\n".join(filter(None, (earlier.content, later.content))),
        reasoning_content="\n".join(thoughts) or None,
        tool_calls=earlier.tool_calls + later.tool_calls,
    )
