"""The types that every API converts to and from: a conversation goes in, and events come out."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from chitu.protocol.messages import TokenLogprob

Document = dict[str, str | int | float]  # templates mostly read `text`, and some a `title`

# Stands for an image in a message's text, on the way to the template. No user can guess it.
IMAGE_MARK = str(10**29 + secrets.randbelow(9 * 10**29))


class ImagePart(Struct, frozen=True):
    url: str
    at: int  # in its message's content
    stand_in: int = 0  # characters there that tell a model without images of it; 0: it is needed


class Function(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]


class ToolCall(Struct, frozen=True, kw_only=True, tag="function"):
    id: str
    function: Function


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields are named as chat templates expect. A template sees only those that are set."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    images: tuple[ImagePart, ...] = ()

    @property
    def is_untrusted(self) -> bool:
        """Whether its text comes from neither the application nor the model."""
        return self.role in ("user", "tool")


class Tool(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema; None: it takes no arguments
    strict: bool | None = None  # even a call that the model chose to make must fit the schema


class ToolConfig(Struct, frozen=True, kw_only=True):
    """The tools on offer, and how the reply may use them."""

    tools: tuple[Tool, ...] = ()
    required: tuple[Tool, ...] = ()  # if there are any, the reply must call one of them
    allowed: tuple[Tool, ...] = ()  # if there are any, it may call no other
    parallel: bool = True  # whether it may make several calls
    described: frozenset[str] = frozenset()  # tools that a message describes, so none is listed

    @property
    def listed(self) -> tuple[Tool, ...]:
        return tuple(tool for tool in self.tools if tool.name not in self.described)

    @property
    def enforced(self) -> bool:
        """Whether calls need a grammar."""
        return bool(self.required or self.allowed) or any(tool.strict for tool in self.tools)


class Conversation(Struct, frozen=True, kw_only=True):
    """A chat request, whichever API it came through."""

    messages: list[Message]
    tool_config: ToolConfig = ToolConfig()
    documents: list[Document] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)


class StructuredOutputsParams(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What the reply's text must match. Exactly one constraint is set. The names are vLLM's."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Sequence[str], Meta(min_length=1)] | None = None
    grammar: str | None = None  # Lark or GBNF
    strict: bool = False  # an object in `json` gets no keys beyond those that its schema lists

    def __post_init__(self) -> None:
        given = (self.json, self.regex, self.choice, self.grammar)
        if sum(each is not None for each in given) + bool(self.json_object) != 1:
            raise ValueError("Set exactly one of json, json_object, regex, choice and grammar")


Kind = Literal["reasoning", "text", "call"]
FinishReason = Literal["stop", "length", "tool_calls"]


class OutputPiece(Struct, frozen=True):
    """A run of reasoning, of text, or of one call's arguments, which are JSON."""

    kind: Kind
    text: str
    call: int = 0  # which of the choice's calls
    name: str = ""  # the function's, in a call's first piece

    def continues(self, earlier: "OutputPiece") -> bool:
        return self.kind == earlier.kind and self.call == earlier.call


class Event(Struct, kw_only=True):
    """What one choice gained in a step. A whole choice is an event too: see `join`."""

    index: int  # of the choice, counting through all the prompts of a call
    pieces: list[OutputPiece]  # in the order in which the model wrote them
    token_ids: list[int]
    offsets: list[int]  # where each token begins in what the choice wrote
    logprobs: list[TokenLogprob]  # one per token, if asked for
    first: bool
    prompt_logprobs: list[TokenLogprob]  # for prompt[1:], in the first event, if asked for
    cached_tokens: int  # in the first event
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the stop string or stop token that ended the choice

    @property
    def text(self) -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == "text"])

    @property
    def reasoning(self) -> str:
        return "".join([piece.text for piece in self.pieces if piece.kind == "reasoning"])

    @property
    def calls(self) -> list[OutputPiece]:
        return [piece for piece in self.pieces if piece.kind == "call"]


def merge(pieces: Iterable[OutputPiece]) -> list[OutputPiece]:
    """Joins neighbouring pieces of the same kind and call."""
    runs: list[list[OutputPiece]] = []
    for piece in pieces:
        if runs and piece.continues(runs[-1][0]):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return [structs.replace(run[0], text="".join([each.text for each in run])) for run in runs]


def join(events: Sequence[Event]) -> Event:
    """Successive events of one choice, as one."""
    head, last = events[0], events[-1]
    return Event(
        index=head.index,
        pieces=merge(piece for event in events for piece in event.pieces),
        token_ids=[token for event in events for token in event.token_ids],
        offsets=[offset for event in events for offset in event.offsets],
        logprobs=[logprob for event in events for logprob in event.logprobs],
        first=head.first,
        prompt_logprobs=head.prompt_logprobs,
        cached_tokens=head.cached_tokens,
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
    )
