"""A request to the Responses API, as a conversation."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from chitu.frontend.errors import RequestError
from chitu.frontend.messages import Mode, effort_kwargs
from chitu.server.generating import Json
from chitu.server.openai.responses_items import History, Reasoning
from chitu.server.openai.responses_tools import StatedTool, ToolChoice
from chitu.text.conversation import Conversation, Message

# These add nothing: reasoning comes in the clear, and there are no hosted tools or images.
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


class ResponsesRequest(Struct, kw_only=True):
    input: str | list[Json] = field(default_factory=list)  # an item's type decides its fields
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[StatedTool] = field(default_factory=list)
    tool_choice: Mode | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: Reasoning = Reasoning()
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

    def conversation(self, history: History) -> Conversation:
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
