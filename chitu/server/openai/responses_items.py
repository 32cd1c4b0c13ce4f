"""The items of a Responses history, as the messages of a chat."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from chitu.frontend.errors import RequestError, checked
from chitu.frontend.messages import Content, Effort, Part, result_text, text_of, tool_call
from chitu.server.generating import Json
from chitu.server.openai.responses_custom import ARGUMENT
from chitu.server.openai.responses_tools import SEARCH, Callee, Catalog, StatedTool
from chitu.text.conversation import Message
from chitu.text.formats import to_json

T = TypeVar("T")

_ENCRYPTED = "[An earlier part of this conversation is left out: another server encrypted it.]"
_BOOKKEEPING = frozenset(("type", "id", "call_id", "status", "caller", "created_by"))


class _Part(Part):
    refusal: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None


class _AgentMessage(Struct):
    author: str
    content: Content = None


class _Reasoning(Struct):
    content: Content = None
    summary: Content = None


class _Call(Struct):
    name: str
    namespace: str | None = None
    call_id: str | None = None
    arguments: Any = None
    input: str = ""


class _Output(Struct):
    call_id: str | None = None
    output: Content = None


class _Tools(Struct):
    tools: list[StatedTool] = field(default_factory=list)


class Reasoning(Struct, frozen=True):
    effort: Effort | None = None


class _Update(Struct):
    reasoning: Reasoning | None = None
    text: Any = None
    tools: Any = None

    def __post_init__(self) -> None:
        if self.text or self.tools:
            raise ValueError("Only `reasoning` can be updated. Put the others in the request")


def type_of(item: Json) -> str:
    """A message and a reference may leave it out."""
    if (stated := item.get("type")) is not None:
        return str(stated)
    return "item_reference" if "id" in item and "role" not in item else "message"


class History:
    """Reads items, each with the name that an error should give it."""

    def __init__(self, items: Iterable[tuple[str, Json]], tools: list[StatedTool]) -> None:
        listed = [(param, type_of(item), item) for param, item in items]
        loaded = [
            tool
            for param, kind, item in listed
            if kind in ("additional_tools", "tool_search_output")
            for tool in _as(item, _Tools, param).tools
        ]
        self.catalog = Catalog(tools, loaded)
        self.effort: Effort | None = None  # if an item has changed it
        self.left_out: list[str] = []  # types
        self.messages: list[Message] = []
        messages = filter(None, (self._message(*each) for each in listed))
        for role, run in groupby(messages, lambda message: message.role):
            turn = list(run)
            self.messages += [_one_turn(turn)] if role == "assistant" else turn

    def _message(self, param: str, kind: str, item: Json) -> Message | None:
        call_id = str(item.get("call_id") or "")
        match kind:
            case "message":
                return _said(_as(item, _Message, param), param)
            case "agent_message":
                sent = _as(item, _AgentMessage, param)
                text = result_text(sent.content, param)
                return Message(role="user", content=f"From the agent {sent.author}:\n{text}")
            case "reasoning":
                reasoning = _as(item, _Reasoning, param)
                if thought := text_of(reasoning.content or reasoning.summary, param):
                    return Message(role="assistant", content="", reasoning_content=thought)
            case "function_call":
                call = _as(item, _Call, param)
                callee = Callee("function", call.name, call.namespace or None)
                return self._called(call_id, callee, call.arguments, param)
            case "custom_tool_call":
                call = _as(item, _Call, param)
                callee = Callee("custom", call.name, call.namespace or None)
                return self._called(call_id, callee, {ARGUMENT: call.input}, param)
            case "function_call_output" | "custom_tool_call_output":
                return _result(call_id, result_text(_as(item, _Output, param).output, param))
            case "tool_search_call" if call_id:
                callee = Callee("tool_search", SEARCH)
                return self._called(call_id, callee, item.get("arguments"), param)
            case "tool_search_output" if call_id:
                return _result(call_id, self._found(_as(item, _Tools, param).tools))
            case "additional_tools":
                pass  # they are in the catalog
            case "configuration_update":
                update = _as(item, _Update, param).reasoning
                self.effort = (update and update.effort) or self.effort
            case "compaction":
                return Message(role="user", content=_ENCRYPTED)
            # Built-in tools that the client ran, such as `shell` and `apply_patch`.
            case _ if call_id and kind.endswith("_call"):
                callee = Callee("function", kind.removesuffix("_call"))
                return self._called(call_id, callee, _payload(item), param)
            case _ if kind.endswith("_call_output"):
                return _result(call_id or str(item.get("id") or ""), _built_in_result(item, param))
            case _ if "role" in item or kind.startswith("input_") or kind.endswith("text"):
                raise RequestError("A message has the type `message`, and holds its parts.", param)
            case _:
                self.left_out.append(kind)
        return None

    def _called(self, call_id: str, callee: Callee, arguments: object, param: str) -> Message:
        call = tool_call(call_id, self.catalog.name_of(callee), arguments, param)
        return Message(role="assistant", content="", tool_calls=[call])

    def _found(self, tools: list[StatedTool]) -> str:
        names = ", ".join(map(self.catalog.name_of, Catalog([], tools).callees))
        return f"These tools can now be called: {names}." if names else "No tool was found."


def _as(item: Json, kind: type[T], param: str) -> T:
    try:
        return checked(item, kind)
    except RequestError as error:
        problem = str(error).removeprefix(f"{error.param}: ")
        raise RequestError(problem, f"{param}.{error.param}" if error.param else param) from None


def _said(message: _Message, param: str) -> Message:
    content: Content
    if isinstance(message.content, list):
        content = [Part("text", p.refusal) if p.type == "refusal" else p for p in message.content]
    else:
        content = message.content
    role = "system" if message.role == "developer" else message.role
    return Message(role=role, content=text_of(content, param))


def _result(call_id: str, text: str) -> Message:
    return Message(role="tool", content=text, tool_call_id=call_id)


def _payload(item: Json) -> Json:
    return {key: value for key, value in item.items() if key not in _BOOKKEEPING}


def _built_in_result(item: Json, param: str) -> str:
    match item.get("output"):
        case {"type": str(kind)}:  # a screenshot
            return result_text([Part(kind)], param)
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
