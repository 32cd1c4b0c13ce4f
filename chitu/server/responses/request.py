"""Converts a Responses request and its input items to a conversation."""

from collections.abc import Iterable
from itertools import chain, groupby
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field

from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import (
    Content,
    ContentPart,
    Effort,
    Mode,
    effort_kwargs,
    result_text,
    text_of,
    tool_call,
    with_content,
)
from chitu.server.body import Json
from chitu.server.responses.tools import (
    CUSTOM_ARGUMENT,
    TOOL_SEARCH,
    ClientTool,
    ResponsesTool,
    ToolCatalog,
    ToolChoice,
)
from chitu.text.conversation import Conversation, Message
from chitu.text.formats import to_json

T = TypeVar("T")

_ENCRYPTED = "[An earlier part of this conversation is left out: another server encrypted it.]"
_BOOKKEEPING = frozenset(("type", "id", "call_id", "status", "caller", "created_by"))

# These add nothing: reasoning comes in the clear, and replies have no hosted tools or images.
_Include = Literal[
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class _Text(Struct, frozen=True):
    format: _Format | None = None


class _ReasoningConfig(Struct, frozen=True):
    effort: Effort | None = None


class ResponsesRequest(Struct, kw_only=True):
    input: str | list[Json] = field(default_factory=list)  # an item's type decides its fields
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[ResponsesTool] = field(default_factory=list)
    tool_choice: Mode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    stream: bool = False
    include: list[_Include] | None = None
    metadata: dict[str, str] | None = None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, list):
            return self.input
        return [{"role": "user", "content": self.input}]

    def conversation(self, history: "InputHistory") -> Conversation:
        if not history.messages:
            raise RequestError("It needs at least one message.", "input")
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        effort = history.effort or self.reasoning.effort
        return Conversation(
            messages=system + history.messages,
            tool_config=history.catalog.tool_config(
                self.tool_choice, parallel=self.parallel_tool_calls
            ),
            template_kwargs=effort_kwargs(effort) | self.chat_template_kwargs,
        )


class _Part(ContentPart):
    refusal: str | None = None


class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None


class _AgentMessage(Struct):
    author: str
    content: Content = None


class _ReasoningItem(Struct):
    content: Content = None
    summary: Content = None


class _CallItem(Struct):
    name: str
    namespace: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: str = ""


class _OutputItem(Struct):
    call_id: str | None = None
    output: Content = None


class _ToolsItem(Struct):
    tools: list[ResponsesTool] = field(default_factory=list)


class _UpdateItem(Struct):
    reasoning: _ReasoningConfig | None = None
    text: Any = None
    tools: Any = None

    def __post_init__(self) -> None:
        if self.text or self.tools:
            raise ValueError("Only `reasoning` can be updated. Put the others in the request")


def type_of(item: Json) -> str:
    """An item's type, which a message and a reference may leave out."""
    if (kind := item.get("type")) is not None:
        return str(kind)
    return "item_reference" if "id" in item and "role" not in item else "message"


class InputHistory:
    """Input items as chat messages. Each item comes with the `param` that its errors name."""

    def __init__(self, items: Iterable[tuple[str, Json]], tools: list[ResponsesTool]) -> None:
        listed = [(param, type_of(item), item) for param, item in items]
        # The catalog needs every tool before the first call is read.
        loaded = {
            index: _checked_item(item, _ToolsItem, param).tools
            for index, (param, kind, item) in enumerate(listed)
            if kind in ("additional_tools", "tool_search_output")
        }
        self.catalog = ToolCatalog(tools, chain.from_iterable(loaded.values()))
        self.effort: Effort | None = None  # if an item has changed it
        self.left_out: list[str] = []  # types
        self.messages: list[Message] = []
        messages = filter(
            None, (self._message(*each, loaded.get(i, [])) for i, each in enumerate(listed))
        )
        for role, run in groupby(messages, lambda message: message.role):
            turn = list(run)
            self.messages += [_one_turn(turn)] if role == "assistant" else turn

    def _message(
        self, param: str, kind: str, item: Json, tools: list[ResponsesTool]
    ) -> Message | None:
        call_id = str(item.get("call_id") or "")
        match kind:
            case "message":
                return _plain_message(_checked_item(item, _MessageItem, param), param)
            case "agent_message":
                sent = _checked_item(item, _AgentMessage, param)
                text = result_text(sent.content, param)
                return Message(role="user", content=f"From the agent {sent.author}:\n{text}")
            case "reasoning":
                reasoning = _checked_item(item, _ReasoningItem, param)
                if thought := text_of(reasoning.content or reasoning.summary, param):
                    return Message(role="assistant", content="", reasoning_content=thought)
            case "function_call":
                call = _checked_item(item, _CallItem, param)
                client_tool = ClientTool("function", call.name, call.namespace or None)
                return self._call_message(call_id, client_tool, call.arguments, param)
            case "custom_tool_call":
                call = _checked_item(item, _CallItem, param)
                client_tool = ClientTool("custom", call.name, call.namespace or None)
                return self._call_message(
                    call_id, client_tool, {CUSTOM_ARGUMENT: call.input}, param
                )
            case "function_call_output" | "custom_tool_call_output":
                output = _checked_item(item, _OutputItem, param).output
                return with_content(_result(call_id, ""), output, param, result=True)
            case "tool_search_call" if call_id:
                client_tool = ClientTool("tool_search", TOOL_SEARCH)
                return self._call_message(call_id, client_tool, item.get("arguments"), param)
            case "tool_search_output" if call_id:
                return _result(call_id, self._search_result(tools))
            case "additional_tools":
                pass  # they are in the catalog
            case "configuration_update":
                update = _checked_item(item, _UpdateItem, param).reasoning
                self.effort = (update and update.effort) or self.effort
            case "compaction":
                return Message(role="user", content=_ENCRYPTED)
            # Built-in tools that the client ran, such as `shell` and `apply_patch`.
            case _ if call_id and kind.endswith("_call"):
                client_tool = ClientTool("function", kind.removesuffix("_call"))
                return self._call_message(call_id, client_tool, _payload(item), param)
            case _ if kind.endswith("_call_output"):
                message = _result(call_id or str(item.get("id") or ""), "")
                return with_content(message, _built_in_result(item), param, result=True)
            case _ if "role" in item or kind.startswith("input_") or kind.endswith("text"):
                raise RequestError("A message has the type `message`, and holds its parts.", param)
            case _:
                self.left_out.append(kind)
        return None

    def _call_message(
        self, call_id: str, client_tool: ClientTool, arguments: object, param: str
    ) -> Message:
        call = tool_call(call_id, self.catalog.name_of(client_tool), arguments, param)
        return Message(role="assistant", content="", tool_calls=[call])

    def _search_result(self, tools: list[ResponsesTool]) -> str:
        names = ", ".join(map(self.catalog.name_of, ToolCatalog([], tools).client_tools))
        return f"These tools can now be called: {names}." if names else "No tool was found."


def _checked_item(item: Json, kind: type[T], param: str) -> T:
    try:
        return checked(item, kind)
    except RequestError as error:
        problem = str(error).removeprefix(f"{error.param}: ")
        raise RequestError(problem, f"{param}.{error.param}" if error.param else param) from None


def _plain_message(message: _MessageItem, param: str) -> Message:
    content: Content
    if isinstance(message.content, list):
        content = [
            ContentPart("text", p.refusal) if p.type == "refusal" else p for p in message.content
        ]
    else:
        content = message.content
    role = "system" if message.role == "developer" else message.role
    return with_content(Message(role=role, content=""), content, param)


def _result(call_id: str, text: str) -> Message:
    return Message(role="tool", content=text, tool_call_id=call_id)


def _payload(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in _BOOKKEEPING}


def _built_in_result(item: Json) -> Content:
    match item.get("output"):
        case {"type": str(kind), **rest}:  # a screenshot
            return [ContentPart(kind, image_url=rest.get("image_url"))]
        case str(text) if text:
            return text
        case None | "":
            return str(item.get("status") or "")
        case output:
            return to_json(output)


def _one_turn(messages: list[Message]) -> Message:
    """The API lists a turn's reasoning, text and calls as items, and templates want them whole."""
    thoughts = filter(None, (message.reasoning_content for message in messages))
    return Message(
        role="assistant",
        content="\n".join(filter(None, (message.content for message in messages))),
        reasoning_content="\n".join(thoughts) or None,
        tool_calls=[call for message in messages for call in message.tool_calls],
    )
