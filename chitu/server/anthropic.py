"""Anthropic's Messages API: POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct, field, structs

from chitu.frontend.client import Client
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import (
    Content,
    ContentPart,
    Effort,
    SamplingParams,
    Stop,
    build_tool_config,
    text_of,
    thinking_kwargs,
    tool_call,
    with_content,
)
from chitu.server.body import Json
from chitu.server.errors import anthropic_error, describe_error
from chitu.server.fields import FieldMap, Route
from chitu.server.serving import (
    BlockReply,
    ContentBlock,
    ParsedRequest,
    generate,
    serve_with_tokenizer,
)
from chitu.text.conversation import Conversation, Message, Tool, ToolConfig
from chitu.text.formats import to_json

router = APIRouter()

_REQUIRED_FIELDS = {
    "thinking": ("thinking",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
}
_PROVIDER_BLOCKS = ("redacted_thinking", "mcp_tool_listing", "fallback")

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _ToolDefinition(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted(self) -> bool:
        """Whether it runs on Anthropic's servers, or has a schema that only their models know."""
        return self.type not in (None, "custom") and self.input_schema is None

    def tool(self) -> Tool:
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class _ChangedTool(Struct):
    name: str | None = None
    definition: _ToolDefinition | None = None


class _ToolResult(Struct):
    content: Content


class _InputBlock(ContentPart):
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
        for name in _REQUIRED_FIELDS.get(self.type, ()):
            if getattr(self, name) is None:
                raise ValueError(f"A `{self.type}` block needs `{name}`")

    @property
    def is_provider_side(self) -> bool:
        """Whether it records work done on a provider's servers, which the turn's text sums up."""
        return self.type in _PROVIDER_BLOCKS or self.type.endswith(("_tool_use", "_tool_result"))

    def part(self) -> ContentPart:
        if self.type == "compaction":  # a summary, which stands for turns that the client dropped
            return ContentPart("text", str(self.content or ""))
        if self.type in ("tool_addition", "tool_removal") and self.tool:
            name = (self.tool.definition or self.tool).name
            state = "now" if self.type == "tool_addition" else "no longer"
            return ContentPart("text", f"[The tool {name} is {state} available.]" if name else "")
        return self

    def result(self, undescribed: dict[str, Tool]) -> Message:
        try:
            content = checked({"content": self.content}, _ToolResult).content
        except RequestError as error:
            raise RequestError(f"In a tool's result: {error}", "messages") from None
        if isinstance(content, list):
            content = [_described(part, undescribed) for part in content]
        lead = "Error: " if self.is_error else ""
        message = Message(role="tool", content=lead, tool_call_id=self.tool_use_id)
        return with_content(message, content, "messages", result=True)


def _described(part: ContentPart, undescribed: dict[str, Tool]) -> ContentPart:
    """Describes a deferred tool in place. At the prompt's start it would miss the prefix cache."""
    if part.type == "tool_reference" and (tool := undescribed.pop(part.tool_name or "", None)):
        return ContentPart(
            "text", f"You can now call this tool: {to_json(msgspec.to_builtins(tool))}"
        )
    return part


class _InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_InputBlock]

    def definitions(self) -> Iterator[_ToolDefinition]:
        for block in [] if isinstance(self.content, str) else self.content:
            if block.type == "tool_addition" and block.tool and block.tool.definition:
                yield block.tool.definition

    def messages(self, undescribed: dict[str, Tool]) -> Iterator[Message]:
        """Tool results become separate messages. Tools they describe leave `undescribed`."""
        if isinstance(self.content, str):
            yield Message(role=self.role, content=self.content)
            return
        blocks = [block for block in self.content if not block.is_provider_side]
        results = [block.result(undescribed) for block in blocks if block.type == "tool_result"]
        yield from results
        if results and len(results) == len(blocks):
            return
        parts = [block.part() for block in blocks if block.type not in _REQUIRED_FIELDS]
        thoughts = [block.thinking or "" for block in blocks if block.type == "thinking"]
        empty = Message(
            role=self.role,
            content="",
            reasoning_content="\n".join(thoughts) or None,
            tool_calls=[
                tool_call(block.id or "", block.name or "", block.input, "messages")
                for block in blocks
                if block.type == "tool_use"
            ],
        )
        # Agents put some of what their tools read, such as a PDF, beside the results.
        yield with_content(empty, parts, "messages", result=bool(results))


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


class _CountTokensRequest(Struct, kw_only=True):
    """The fields that make the prompt."""

    messages: Annotated[list[_InputMessage], Meta(min_length=1)]
    system: Content = None
    tools: list[_ToolDefinition] = field(default_factory=list)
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

    def _defined(self) -> list[_ToolDefinition]:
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
            return build_tool_config(tools, mode, [choice.name], parallel=False)
        return build_tool_config(tools, mode, None, parallel=not choice.disable_parallel_tool_use)


class _MessagesRequest(_CountTokensRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    n: Annotated[int, Meta(ge=1, le=1)] = 1
    stop_sequences: Annotated[list[Stop], Meta(max_length=64)] | None = None
    stream: bool = False


_FIELDS = FieldMap(Route.MESSAGES, SamplingParams, _MessagesRequest)
_COUNT_FIELDS = FieldMap(Route.TOKENIZE, _CountTokensRequest)


@router.post("/v1/messages", openapi_extra=_FIELDS.openapi)
async def create_message(request: Request) -> Response:
    return await generate(request, _parse)


def _parse(request: Request, raw: Json) -> ParsedRequest:
    fields = _FIELDS.normalize(request, raw)
    args = checked(fields, _MessagesRequest)
    request.app.state.hosted_tools.log(args.hosted_types())
    prompts = [(args.conversation(), checked(fields, SamplingParams))]
    return ParsedRequest(prompts=prompts, reply=_MessagesReply, stream=args.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=_COUNT_FIELDS.openapi)
async def count_tokens(request: Request) -> Response:
    def count(client: Client, raw: Json) -> Json:
        conversation = checked(
            _COUNT_FIELDS.normalize(request, raw), _CountTokensRequest
        ).conversation()
        return {"input_tokens": len(client.tokenize(conversation, add_special_tokens=False))}

    return await serve_with_tokenizer(request, count, "generate")


class _MessagesReply(BlockReply):
    id_prefixes = {"reasoning": "", "text": "", "call": "toolu"}  # noqa: RUF012

    def body(self) -> Json:
        return {
            "id": f"msg_{self.generation.id}",
            "type": "message",
            "role": "assistant",
            "model": self.generation.model,
            "content": [_content(block) for block in self.blocks],
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def on_start(self) -> list[Json]:
        return [{"type": "message_start", "message": self.body()}]

    def on_block_start(self, block: ContentBlock) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def on_block_delta(self, block: ContentBlock, text: str) -> Json:
        kind, key = _DELTAS[block.head.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def on_block_stop(self, block: ContentBlock) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def on_finish(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        return [delta, {"type": "message_stop"}]

    def on_error(self, error: Exception) -> list[Json]:
        status, body = describe_error(error)
        return [anthropic_error(status, body["error"]["message"])]

    def _stop_fields(self) -> Json:
        if not (last := self.last):
            return {"stop_reason": None, "stop_sequence": None}
        if last.finish_reason == "stop" and isinstance(last.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        if last.finish_reason == "length" and self.generation.prompt_of(last).capped:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }


def _content(block: ContentBlock) -> Json:
    if block.head.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.head.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = {}  # for a call that is unfinished or malformed: the field must be an object
    with suppress(ValueError, RecursionError):
        arguments = msgspec.json.decode(block.text, type=dict[str, Any])
    return {"type": "tool_use", "id": block.id, "name": block.head.name, "input": arguments}
