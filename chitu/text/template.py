"""Chat templates, rendered as transformers renders them. A template is untrusted code."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import product
from typing import Any, NoReturn, Protocol

import msgspec
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import structs

from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Function, Message, Tool, ToolCall

# MERGED chitu.text.probing
# A template shows what it supports by what it makes of small chats.

_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
_CALL = ToolCall(id="probe0000", function=Function("probe_tool", {"probe_key": "probe_value"}))

QUESTION = Message(role="user", content="?")
TOOL = Tool(name="probe_tool", description="A probe.", parameters=_PARAMETERS)
CALLED = Message(role="assistant", content="", tool_calls=[_CALL])
RESULT = Message(role="tool", content="probe_result", tool_call_id="probe0000")


class Renderer(Protocol):
    """A chat template, or an encoder in its place, which knows what form of arguments it needs."""

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str: ...


def probe(template: Renderer, conversation: Conversation, *, quote: bool = False) -> str:
    """The prompt, which is empty if the template refuses."""
    with suppress(ChituError):
        return template.render(conversation, quote_arguments=quote)
    return ""


# MERGED chitu.text.template
# Chat templates, rendered as transformers renders them. A template is untrusted code.

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._named_tokens = named_tokens

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        """Some templates take a past call's arguments as a mapping, and some as JSON text."""
        return self._render(conversation, self._reasoning_keys, quote=quote_arguments)

    @cached_property
    def _reasoning_keys(self) -> Sequence[str]:
        """The first name by which it shows past reasoning: given two, it might show it twice."""
        thought = "probe_thought"
        reply = Message(role="assistant", content="?", reasoning_content=thought)
        called = structs.replace(CALLED, reasoning_content=thought)
        switches = {"thinking": True, "enable_thinking": True}
        chats = [[QUESTION, reply], [QUESTION, called, RESULT]]
        for key, messages, quote in product(_REASONING_KEYS, chats, (False, True)):
            chat = Conversation(messages=messages, template_kwargs=switches)
            with suppress(ChituError):
                if thought in self._render(chat, [key], quote=quote):
                    return [key]
        return _REASONING_KEYS  # a switch of its own may yet show one

    def _render(self, conversation: Conversation, keys: Sequence[str], *, quote: bool) -> str:
        messages = msgspec.to_builtins(conversation.messages)
        for message in messages:
            if "reasoning_content" in message:
                message |= dict.fromkeys(keys, message["reasoning_content"])
        if quote:
            for call in (call for message in messages for call in message.get("tool_calls", ())):
                call["function"]["arguments"] = _to_json(call["function"]["arguments"])
        variables = {
            **self._named_tokens,
            "tools": None,
            "documents": None,
            **conversation.template_kwargs,
            "messages": messages,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        if tools := msgspec.to_builtins(conversation.tool_config.tools):
            variables["tools"] = [{"type": "function", "function": tool} for tool in tools]
        try:
            return self._template.render(variables)
        except Exception as error:  # a template is a program: it may raise anything
            raise ChituError(f"The chat template failed on these messages: {error}") from error

    @cached_property
    def _template(self) -> Template:
        """Compiled at first use, so that a broken template leaves plain completions working."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        return environment.from_string(self._source)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
