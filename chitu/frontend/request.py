"""What a caller may ask for: sampling parameters, and a chat in OpenAI's form."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct, structs

from chitu.checkpoint.base import Checkpoint
from chitu.errors import ChituError
from chitu.frontend.errors import RequestError, checked
from chitu.text.conversation import (
    Conversation,
    Document,
    Function,
    ImagePart,
    Message,
    StructuredOutputsParams,
    Tool,
    ToolCall,
    ToolConfig,
)
from chitu.text.formats import NAME

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Limit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Stop = Annotated[str, Meta(max_length=256)]
Word = Annotated[str, Meta(min_length=1, max_length=256)]
Mode = Literal["none", "auto", "required"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class SamplingParams(Struct, kw_only=True):
    """vLLM's names and meanings. A sampling field left at None takes the checkpoint's default."""

    n: Annotated[int, Meta(ge=1, le=128)] = 1
    max_tokens: Count | None = 16  # None: as many as the checkpoint and the context allow
    min_tokens: Count = 0

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None  # 0 and -1 keep all
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Bias] | None = None
    allowed_token_ids: Annotated[Sequence[int], Meta(min_length=1, max_length=2**18)] | None = None
    bad_words: Annotated[Sequence[Word], Meta(max_length=1024)] | None = None
    seed: int | None = None

    stop: Stop | Annotated[Sequence[Stop], Meta(max_length=64)] | None = None
    stop_token_ids: Annotated[Sequence[int], Meta(max_length=1024)] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: Limit | None = None  # -1 sets none

    truncate_prompt_tokens: Limit | None = None  # -1: as many as leave room for max_tokens
    truncation_side: Literal["left", "right"] | None = None  # that is cut off; left by default
    suffix: str | None = None  # the text that is to follow the output

    logprobs: Count | None = None  # alternatives beside each new token
    prompt_logprobs: Limit | None = None  # the same for the prompt, where -1 is all
    skip_special_tokens: bool = True
    # Only requests with the same salt share cached pages.
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None

    @property
    def stop_strings(self) -> list[str]:
        """Clients send an empty string to mean none."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


def checked_params(params: SamplingParams) -> SamplingParams:
    """A struct built in Python has not been checked, as one decoded from JSON has."""
    fields = structs.asdict(params)
    if isinstance(params.structured_outputs, Struct):
        fields["structured_outputs"] = structs.asdict(params.structured_outputs)
    return checked(fields, SamplingParams)


class GenerationConfig(Struct, frozen=True, kw_only=True):
    """A checkpoint's defaults, for what a request leaves out."""

    sampling: dict[str, Any]  # by the names in SamplingParams, and within its bounds
    max_tokens: int | None
    eos: frozenset[int]

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        generation = checkpoint.generation_config()
        sampling = {
            key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None
        }
        if generation.get("do_sample") is False:
            sampling["temperature"] = 0.0
        max_tokens = generation.get("max_new_tokens")
        try:
            checked(sampling | {"max_tokens": max_tokens}, SamplingParams)
        except RequestError as error:
            raise ChituError(
                f"{checkpoint}: generation_config.json has a default that can't be used: {error}"
            ) from None

        eos = _eos_ids(generation) or _eos_ids(checkpoint.config())
        return cls(sampling=sampling, max_tokens=max_tokens, eos=eos)


def _eos_ids(settings: dict[str, Any]) -> frozenset[int]:
    ids = settings.get("eos_token_id")
    return frozenset([ids] if isinstance(ids, int) else ids or [])


class ContentPart(Struct):
    type: str
    text: str | None = None
    tool_name: str | None = None  # of a `tool_reference`
    image_url: Any = None  # OpenAI's: a URL, or an object with one
    source: Any = None  # Anthropic's

    @property
    def is_image(self) -> bool:
        return self.type in ("image_url", "input_image", "image", "computer_screenshot")

    @property
    def url(self) -> str | None:
        match self.image_url or self.source:
            case str(url) | {"url": str(url)}:
                return url
            case {"type": "base64", "data": str(data)}:
                return f"data:;base64,{data}"
        return None


Content = str | list[ContentPart] | None


class _Function(Struct):
    name: str
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None  # vLLM's name for reasoning_content
    refusal: str | None = None  # what OpenAI's models say in place of content
    prefix: bool | None = None  # SGLang's way to ask for continue_final_message
    function_call: Any = None
    audio: Any = None
    tools: Any = None

    def __post_init__(self) -> None:
        for name in ("function_call", "audio", "tools"):
            if getattr(self, name):
                raise ValueError(f"A message's `{name}` is not supported")
        if self.reasoning and self.reasoning_content not in (None, "", self.reasoning):
            raise ValueError("Its `reasoning` contradicts its `reasoning_content`")


class _Tool(Struct):
    function: Tool | None = None
    type: str = "function"  # any other kind but `custom` runs on its provider's servers

    def __post_init__(self) -> None:
        if self.type == "custom":
            raise ValueError("Only the Responses API takes custom tools here")
        if (self.type == "function") != (self.function is not None):
            raise ValueError("A tool has a `function` if that is its type, and only then")


class _Name(Struct):
    name: str


class _NamedTool(Struct):
    function: _Name
    type: Literal["function"] = "function"


class _AllowedTools(Struct):
    tools: list[_NamedTool]
    mode: Literal["auto", "required"] = "auto"


class _ToolChoice(Struct):
    """Either kind: `type` may be left out, so they can't be a tagged union."""

    type: Literal["function", "allowed_tools"] = "function"
    function: _Name | None = None
    allowed_tools: _AllowedTools | None = None


class Chat(Struct, kw_only=True):
    """The fields of a chat request that make its prompt."""

    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Mode | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    documents: list[Document] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def hosted_tools(self) -> list[str]:
        """The types of the tools that only a provider's servers can run, which are dropped."""
        return [tool.type for tool in self.tools or [] if not tool.function]

    def conversation(self) -> Conversation:
        last = self.messages[-1]
        if last.prefix and last.role != "assistant":
            raise RequestError("Only the assistant's message can be a prefix.", "messages")
        if self.documents and (self.chat_template_kwargs or {}).get("documents"):
            raise RequestError("They are also in `chat_template_kwargs`.", "documents")
        return Conversation(
            messages=[_message(message) for message in self.messages],
            tool_config=self._tool_config(),
            documents=[document for document in self.documents or [] if document],
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message or bool(last.prefix),
            template_kwargs=effort_kwargs(self.reasoning_effort)
            | (self.chat_template_kwargs or {}),
        )

    def _tool_config(self) -> ToolConfig:
        tools, choice = [t.function for t in self.tools or [] if t.function], self.tool_choice
        if isinstance(choice, str):
            return build_tool_config(tools, choice, None, parallel=self.parallel_tool_calls)
        if choice.type == "function" and choice.function:
            return build_tool_config(tools, "required", [choice.function.name], parallel=False)
        if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
            names = [tool.function.name for tool in allowed.tools]
            return build_tool_config(tools, allowed.mode, names, parallel=self.parallel_tool_calls)
        raise RequestError(f"It has no `{choice.type}`.", "tool_choice")


def build_tool_config(
    tools: Sequence[Tool], mode: Mode, names: Sequence[str] | None, *, parallel: bool
) -> ToolConfig:
    """Validates a request's tools, for any API.

    With `names`, the model sees all tools and may call only those. With mode `none`, it sees none.
    """
    for tool in tools:
        if not re.fullmatch(NAME, tool.name):
            problem = f"A name has only letters, digits and _.:/-, and {tool.name!r} does not."
            raise RequestError(problem, "tools")
    by_name = {tool.name: tool for tool in tools}
    if len(by_name) < len(tools):
        raise RequestError("Two tools have the same name.", "tools")
    for name in names or ():
        if name not in by_name:
            raise RequestError(f"No tool is named {name!r}.", "tool_choice")
    chosen = tuple(tools if names is None else map(by_name.__getitem__, dict.fromkeys(names)))
    if mode == "required":
        if not chosen:
            raise RequestError("It requires a call, and there are no tools.", "tool_choice")
        return ToolConfig(tools=tuple(tools), required=chosen, parallel=parallel)
    if mode == "none" or not chosen:
        return ToolConfig()
    allowed = chosen if len(chosen) < len(tools) else ()
    return ToolConfig(tools=tuple(tools), allowed=allowed, parallel=parallel)


def thinking_kwargs(on: bool) -> dict[str, Any]:
    """Templates have two names for the switch."""
    return {"enable_thinking": on, "thinking": on}


def effort_kwargs(effort: Effort | None) -> dict[str, Any]:
    return thinking_kwargs(effort != "none") | {"reasoning_effort": effort} if effort else {}


def text_of(content: Content, param: str) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if not part.type.endswith("text") or part.text is None:
            raise RequestError(f"Only text is supported, and a {part.type!r} part has none.", param)
    return "\n".join(part.text or "" for part in content)


def result_text(content: Content, param: str) -> str:
    """A tool's result, with a placeholder for each part that is not text.

    An agent can't remove a result from its history, so an error would end its whole session.
    """
    if isinstance(content, list):
        content = [part if part.type.endswith("text") else _placeholder(part) for part in content]
    return text_of(content, param)


def with_content(
    message: Message, content: Content, param: str, *, result: bool = False
) -> Message:
    """The message, followed by this text and these images. A `result` is read by `result_text`."""
    read = result_text if result else text_of
    if not isinstance(content, list):
        return structs.replace(message, content=message.content + read(content, param))
    texts, images, at, after_text = [message.content], [], len(message.content), False
    for part in content:
        if part.is_image and not result:
            if not message.is_untrusted:
                raise RequestError("Only users and tools can send images.", param)
            if not (url := part.url):
                raise RequestError("An image needs a URL or base64 data, and not a file id.", param)
            images.append(ImagePart(url, at))
            after_text = False
            continue
        text = read([part], param)
        texts += ["\n" * after_text, text]
        at += after_text
        if part.is_image and (url := part.url):
            images.append(ImagePart(url, at, len(text)))
        at, after_text = at + len(text), True
    return structs.replace(message, content="".join(texts), images=tuple(images))


def _placeholder(part: ContentPart) -> ContentPart:
    if part.type == "tool_reference" and part.tool_name:
        return ContentPart("text", f"[The tool {part.tool_name} is available.]")
    kind = part.type.removeprefix("input_").removesuffix("_url").replace("_", " ")
    return ContentPart("text", f"[The {kind} here is left out: this model reads only text.]")


def tool_call(id_: str, name: str, arguments: object, param: str) -> ToolCall:
    """Templates need an object, so arguments that are cut off or of another kind go inside one."""
    value = arguments
    if isinstance(arguments, str):
        try:
            value = msgspec.json.decode(arguments.strip() or "null")
        except ValueError:
            pass
        except RecursionError:
            raise RequestError("A tool call's arguments are nested too deeply.", param) from None
    if not isinstance(value, dict):
        value = {} if value is None else {"invalid_arguments": arguments}
    return ToolCall(id=id_, function=Function(name, value))


def _message(message: _Message) -> Message:
    empty = Message(
        role="system" if message.role == "developer" else message.role,
        content="",
        name=message.name,
        reasoning_content=message.reasoning or message.reasoning_content,
        tool_calls=[
            tool_call(call.id or "", call.function.name, call.function.arguments, "messages")
            for call in message.tool_calls or []
        ],
        tool_call_id=message.tool_call_id,
    )
    content = message.content or message.refusal
    return with_content(empty, content, "messages", result=message.role == "tool")
