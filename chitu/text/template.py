"""Renders chat templates as transformers does.

A template is untrusted code, and declares nothing. What it supports is found by probing: rendering
small conversations and looking for their parts in the prompt.
"""

import json
import re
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
from chitu.text.conversation import (
    IMAGE_MARK,
    Conversation,
    Function,
    Message,
    Tool,
    ToolCall,
    ToolConfig,
)
from chitu.text.formats import to_json

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_IN_CONTENT = "content"  # in place of such a key: reasoning is a part of the message's content
# Where templates read tools: a variable, or a key of the system message that holds JSON text.
_TOOL_PLACES = ("tools", "xml_tools", "system.tools", "system.functions")
_DEFAULT_SYSTEM = "You are a helpful assistant that can call functions."


# The parts of probes.
_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
CALL = ToolCall(id="probe0000", function=Function("probe_tool", {"probe_key": "probe_value"}))

QUESTION = Message(role="user", content="?")
TOOL = Tool(name="probe_tool", description="A probe.", parameters=_PARAMETERS)
CALLED = Message(role="assistant", content="", tool_calls=[CALL])
RESULT = Message(role="tool", content="probe_result", tool_call_id="probe0000")
SYSTEM, SYSTEM_2 = (Message(role="system", content=f"probe_system_{n}") for n in (1, 2))
USER, USER_2 = (Message(role="user", content=f"probe_user_{n}") for n in (1, 2))
REPLY, REPLY_2 = (Message(role="assistant", content=f"probe_reply_{n}") for n in (1, 2))


class Renderer(Protocol):
    """A chat template, or an encoder in its place."""

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str: ...


class ChatTemplate:
    """A Jinja template, in a sandbox."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._named_tokens = named_tokens

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        """Some templates take a past call's arguments as a mapping, and some as JSON text."""
        keys, place = self._reasoning_keys, self._tool_place
        return self._render(conversation, keys, place, quote=quote_arguments)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images show a message's text only if it comes as a list of parts."""

        def shows(content: object) -> bool:
            messages = [{"role": "user", "content": content}]
            with suppress(Exception):
                return USER.content in self._template.render(self._named_tokens, messages=messages)
            return False

        return not shows(USER.content) and shows(_parts(USER.content))

    @cached_property
    def _tool_place(self) -> str:
        """The first place from which it shows tools."""
        chat = Conversation(messages=[QUESTION], tool_config=ToolConfig(tools=(TOOL,)))
        for place in _TOOL_PLACES:
            with suppress(ChituError):
                if TOOL.name in self._render(chat, (), place):
                    return place
        return _TOOL_PLACES[0]

    @cached_property
    def _reasoning_keys(self) -> Sequence[str]:
        """The first key under which it shows past reasoning. Given two, it might show it twice."""
        thought = "probe_thought"
        reply = Message(role="assistant", content="?", reasoning_content=thought)
        called = structs.replace(CALLED, reasoning_content=thought)
        switches = {"thinking": True, "enable_thinking": True}
        chats = [[QUESTION, reply], [QUESTION, called, RESULT]]
        for key, messages, quote in product([*_REASONING_KEYS, _IN_CONTENT], chats, (False, True)):
            chat = Conversation(messages=messages, template_kwargs=switches)
            with suppress(ChituError):
                prompt = self._render(chat, [key], quote=quote)
                # A template that knows nothing of parts prints them as data, in quotes.
                if thought in prompt and not (key == _IN_CONTENT and _is_quoted(thought, prompt)):
                    return [key]
        return _REASONING_KEYS  # a template argument that we don't know may still show one

    def _render(
        self,
        conversation: Conversation,
        keys: Sequence[str],
        tool_place: str = _TOOL_PLACES[0],
        *,
        quote: bool = False,
    ) -> str:
        messages = openai_messages(conversation.messages, quote_arguments=quote)
        for message in messages:
            if _IN_CONTENT in keys:
                if (thought := message.get("reasoning_content")) and message["role"] == "assistant":
                    parts = [("thinking", thought), ("text", message["content"])]
                    message["content"] = [{"type": k, k: text} for k, text in parts if text]
            elif "reasoning_content" in message:
                message |= dict.fromkeys(keys, message["reasoning_content"])
        variables = {
            **self._named_tokens,
            "tools": None,
            "documents": None,
            **conversation.template_kwargs,
            "messages": messages,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        if tools := openai_tools(conversation.tool_config.tools):
            if tool_place in ("xml_tools", "system.tools"):  # these take bare definitions
                tools = [tool["function"] for tool in tools]
            if tool_place.startswith("system."):
                if messages[0]["role"] != "system":
                    messages.insert(0, {"role": "system", "content": _DEFAULT_SYSTEM})
                messages[0][tool_place.removeprefix("system.")] = to_json(tools)
            else:
                variables[tool_place] = tools
        for message in messages:
            text = message["content"]
            if isinstance(text, str) and (IMAGE_MARK in text or self._needs_parts):
                message["content"] = _parts(text)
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
        environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
        return environment.from_string(self._source)


def _parts(content: str) -> list[dict[str, str]]:
    pieces = [piece for piece in re.split(f"({IMAGE_MARK})", content) if piece] or [""]
    return [{"type": "image"} if p == IMAGE_MARK else {"type": "text", "text": p} for p in pieces]


def _is_quoted(word: str, prompt: str) -> bool:
    return f"'{word}'" in prompt or f'"{word}"' in prompt


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def openai_messages(messages: list[Message], *, quote_arguments: bool) -> list[dict[str, Any]]:
    plain: list[dict[str, Any]] = msgspec.to_builtins(messages)
    for message in plain:
        message.pop("images", None)  # its text has a mark or a stand-in for each
    if quote_arguments:
        for call in (call for message in plain for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = to_json(call["function"]["arguments"])
    return plain


def openai_tools(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": tool} for tool in msgspec.to_builtins(tools)]


def tool_lines(tools: Sequence[Tool]) -> str:
    """One line of JSON for each tool."""
    return "\n".join(map(to_json, msgspec.to_builtins(tools)))


def probe(template: Renderer, conversation: Conversation, *, quote: bool = False) -> str:
    """The prompt, which is empty if the template refuses."""
    with suppress(ChituError):
        return template.render(conversation, quote_arguments=quote)
    return ""
