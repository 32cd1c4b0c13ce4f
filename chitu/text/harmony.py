"""gpt-oss's Harmony format, in which a reply is a series of messages, each on a channel.

    <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant
    <|channel|>commentary<|message|>a preamble<|end|><|start|>assistant
    <|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

An answer is on the channel `final`. The recipient may also come before the channel.
"""

import re
from typing import Any

from msgspec import structs

from chitu.text.conversation import Conversation, Message, Tool
from chitu.text.formats import NAME, NEXT_MESSAGE, TOOL_FORMATS, ReplyLayout, header, to_json
from chitu.text.reader import Reading, Sink, StreamReader

_MESSAGE = "<|message|>"
_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", _MESSAGE, "to=")
_MAX_HEADER = 256  # characters
# As much as is surely header, where the tag that should end it is missing.
_DAMAGED_HEADER = re.compile(
    r"(?:\s*(?:<\|(?:start|channel|constrain)\|>(?:assistant|analysis|commentary|final|[a-z]*)"
    rf"|to=(?:{NAME})?|json|(?:to?|js?o?)\Z))*\s*"
)
_RECIPIENT = re.compile(rf"to=(?!(?:assistant|user|all)(?![\w.:/-]))({NAME})")


def read_channels(
    reader: StreamReader, layout: ReplyLayout, reason: Sink, answer: Sink
) -> Reading[None]:
    """Sorts messages into reasoning and answer, and returns where all the rest is answer.

    A call joins the answer under the one header that the tool parser knows.
    """
    used: list[Sink] = []
    written = header("analysis") if layout.reasoning_open else (yield from _header(reader))
    while True:
        recipient = found[1] if (found := _RECIPIENT.search(written)) else ""
        is_whole = written.endswith(_MESSAGE) or (yield from reader.peek())
        if is_whole and recipient and (layout.calls or recipient.startswith("functions.")):
            fmt = TOOL_FORMATS["harmony"]
            answer(fmt.call_open + fmt.frame(recipient.removeprefix("functions."))[0])
            return
        sink = reason if re.search(r"<\|channel\|>\s*analysis", written) else answer
        if sink is answer and layout.structured:  # a tag inside such text is just part of it
            return
        if sink in used and (yield from reader.peek()):
            sink("\n\n")
        used.append(sink)
        if not (yield from _body(reader, sink)):
            return
        written = yield from _header(reader)


def _header(reader: StreamReader) -> Reading[str]:
    """Reads a message's header, which is empty if the model wrote none."""
    if not (yield from reader.sees_any(_HEADER_STARTS, whole=True)):
        return ""
    if end := (yield from _header_end(reader)):
        return reader.pop(end)
    found = _DAMAGED_HEADER.match(reader.unread)
    assert found
    return reader.pop(found.end())


def _header_end(reader: StreamReader) -> Reading[int]:
    """The length of the header that comes next, or 0 if nothing ends it."""
    start = yield from reader.past_space()
    for at in range(start, start + _MAX_HEADER):
        if (yield from reader.spells(_MESSAGE, at)):
            return at + len(_MESSAGE)
        if (yield from reader.peek(at)) in "{\n" or (yield from reader.spells("<|end|>", at)):
            break
    return 0


def _body(reader: StreamReader, sink: Sink) -> Reading[bool]:
    """Passes a message's text on, and tells whether another follows. It may mention a tag."""
    while tag := (yield from reader.until(["<|end|>", *_HEADER_STARTS[:2]], sink, trim="\n")):
        at = reader.unread.index(tag)
        if tag == "<|end|>":
            if (yield from reader.sees_any(_HEADER_STARTS[:2], at=at + len(tag))):
                reader.pop(at + len(tag))
                return True
        elif (yield from _header_end(reader)):
            return True
        sink(reader.pop(at + len(tag)))
    return False


def for_template(conversation: Conversation) -> Conversation:
    """Changes what gpt-oss's template would refuse. The conversation is escaped already."""
    tool_config = conversation.tool_config
    return structs.replace(
        conversation,
        messages=list(map(_with_preamble, conversation.messages)),
        tool_config=structs.replace(tool_config, tools=tuple(map(_printable, tool_config.tools))),
    )


def _with_preamble(message: Message) -> Message:
    """The template has one place for text before a call, so the preamble brings its own header."""
    if not (message.tool_calls and message.content and message.reasoning_content):
        return message
    both = message.reasoning_content + NEXT_MESSAGE + header("commentary") + message.content
    return structs.replace(message, content="", reasoning_content=both)


def _printable(tool: Tool) -> Tool:
    """The template adds the description to a string, and likewise the default of a choice."""

    def printable(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            return schema | {"default": to_json(schema["default"])}
        return schema

    parameters = tool.parameters
    if parameters and isinstance(listed := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {k: printable(v) for k, v in listed.items()}}
    return structs.replace(tool, description=tool.description or "", parameters=parameters)
