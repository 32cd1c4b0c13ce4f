"""Renders chat templates as transformers does, and makes up for what a template leaves out.

A template is untrusted code, and declares nothing. What it supports is found by probing: rendering
small conversations and looking for their parts in the prompt.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import groupby, product, takewhile
from typing import Any, NoReturn, Protocol

import msgspec
from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import Struct, structs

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
from chitu.text.formats import TOOL_FORMATS, ToolFormat, to_json
from chitu.text.history import one_call_each, preamble_as_reasoning, with_call_ids

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_IN_CONTENT = "content"  # in place of such a key: reasoning is a part of the message's content
# Where templates read tools: a variable, or a key of the system message that holds JSON text.
_TOOL_PLACES = ("tools", "xml_tools", "system.tools", "system.functions")
_DEFAULT_SYSTEM = "You are a helpful assistant that can call functions."
_SEARCHED = re.compile(r"""(['"])([^'"]+)\1\s+(?:not\s+)?in\s""")  # as in `"/flag" in message`


_PARAMETERS = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
_CALL = ToolCall(id="probe0000", function=Function("probe_tool", {"probe_key": "probe_value"}))

QUESTION = Message(role="user", content="?")
_TOOL = Tool(name="probe_tool", description="A probe.", parameters=_PARAMETERS)
_CALLED = Message(role="assistant", content="", tool_calls=[_CALL])
_RESULT = Message(role="tool", content="probe_result", tool_call_id="probe0000")
_SYSTEM, _SYSTEM_2 = (Message(role="system", content=f"probe_system_{n}") for n in (1, 2))
_USER, _USER_2 = (Message(role="user", content=f"probe_user_{n}") for n in (1, 2))
_REPLY, _REPLY_2 = (Message(role="assistant", content=f"probe_reply_{n}") for n in (1, 2))
_NO_QUERY = Message(role="user", content="")


_INSTRUCTIONS = """\
You can call the functions below. Each line describes one, with a JSON schema for its arguments.

{tools}

When a function would help, call it by writing this, with the real name and arguments:

{example}

Its result will come back in the next turn. When none would help, just answer."""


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
                return _USER.content in self._template.render(self._named_tokens, messages=messages)
            return False

        return not shows(_USER.content) and shows(_parts(_USER.content))

    @cached_property
    def _tool_place(self) -> str:
        """The first place from which it shows tools."""
        chat = Conversation(messages=[QUESTION], tool_config=ToolConfig(tools=(_TOOL,)))
        for place in _TOOL_PLACES:
            with suppress(ChituError):
                if _TOOL.name in self._render(chat, (), place):
                    return place
        return _TOOL_PLACES[0]

    @cached_property
    def _reasoning_keys(self) -> Sequence[str]:
        """The first key under which it shows past reasoning. Given two, it might show it twice."""
        thought = "probe_thought"
        reply = Message(role="assistant", content="?", reasoning_content=thought)
        called = structs.replace(_CALLED, reasoning_content=thought)
        switches = {"thinking": True, "enable_thinking": True}
        chats = [[QUESTION, reply], [QUESTION, called, _RESULT]]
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


class ToolAdapter:
    """Gets tools, past calls and their results into the prompt.

    The template writes those that it supports in the format being parsed. The rest become text.
    """

    def __init__(
        self,
        template: Renderer,
        fmt: ToolFormat | None,
        *,
        source: str = "",
        takes_tools: bool = False,
    ) -> None:
        """With `takes_tools`, a failure on tools is the request's error, and no sign of support."""
        self.template = template
        self._format = fmt or TOOL_FORMATS["hermes"]
        signs = [fmt.trigger, fmt.sign or fmt.trigger] if fmt else [""]

        def shows(part: str, prompt: str) -> bool:
            return part in prompt and any(sign in prompt for sign in signs)

        def lists_tools(*messages: Message) -> bool:
            chat = Conversation(messages=list(messages), tool_config=ToolConfig(tools=(_TOOL,)))
            prompt = probe(template, chat)
            return shows(_TOOL.name, prompt) if prompt else takes_tools

        self._lists_tools = lists_tools(QUESTION)
        # A flag in the system message may replace all of the template's header, tools included.
        searched = {found[2] for found in _SEARCHED.finditer(source)} if self._lists_tools else ()
        self._flags_hiding_tools = [
            flag
            for flag in searched
            if not lists_tools(Message(role="system", content=flag), QUESTION)
        ]

        exchange = Conversation(messages=self._with_ids([QUESTION, _CALLED, _RESULT]))
        history = probe(template, exchange)
        # A template that wants JSON text either fails on a mapping or prints it as Python does.
        self._quote = "probe_value" not in history or "'probe_key'" in history
        history = probe(template, exchange, quote=self._quote) or history
        self._writes_calls = shows("probe_value", history)
        self.knows_tools = self._lists_tools or self._writes_calls
        # Many templates print any role, even one that their model has never seen.
        self._writes_results = self.knows_tools and _RESULT.content in history

        def after(called: Message, *results: Message) -> str:
            chat = Conversation(messages=self._with_ids([QUESTION, called, *results]))
            return probe(template, chat, quote=self._quote) if self._writes_calls else ""

        twice = after(structs.replace(_CALLED, tool_calls=[_CALL, _CALL]), _RESULT, _RESULT)
        self._one_call_each = self._writes_calls and twice.count("probe_value") < 2
        said = after(structs.replace(_CALLED, content=_REPLY.content), _RESULT)
        self._misplaces_preamble = said.find(_REPLY.content) > said.find(_RESULT.content) >= 0

    def render(self, conversation: Conversation) -> str:
        messages, tool_config = self._with_ids(conversation.messages), conversation.tool_config
        if self._one_call_each:
            messages = one_call_each(messages)
        if self._misplaces_preamble:
            messages = list(map(preamble_as_reasoning, messages))
        if tool_config.tools and not self._lists_tools_with(messages):
            messages, tool_config = self._with_instructions(messages, tool_config), ToolConfig()
        if not self._writes_calls:
            messages = [self._calls_as_text(message) for message in messages]
        if not self._writes_results:
            messages = _results_as_text(messages)
        adapted = structs.replace(conversation, messages=messages, tool_config=tool_config)
        return self.template.render(adapted, quote_arguments=self._quote)

    def sample(self) -> str:
        """Prompts with every kind of turn. They show tags that the source builds from parts."""
        system = Message(role="system", content="?")
        reply = Message(role="assistant", content="?", reasoning_content="?")
        chats = [[QUESTION], [system, QUESTION], [QUESTION, reply, QUESTION, reply]]
        chats.append([QUESTION, _CALLED, _RESULT, reply, QUESTION])
        switches = [{"thinking": on, "enable_thinking": on} for on in (False, True)]
        return "".join(
            probe(
                self.template,
                Conversation(messages=messages, tool_config=tool_config, template_kwargs=kwargs),
                quote=self._quote,
            )
            for messages in chats
            for tool_config in (ToolConfig(), ToolConfig(tools=(_TOOL,)))
            for kwargs in switches
        )

    def _with_ids(self, messages: list[Message]) -> list[Message]:
        pattern = self._format.call_id
        return with_call_ids(messages, pattern) if pattern else messages

    def _lists_tools_with(self, messages: list[Message]) -> bool:
        systems = [message.content for message in takewhile(_is_system, messages)]
        hidden = any(flag in text for flag in self._flags_hiding_tools for text in systems)
        return self._lists_tools and not hidden

    def _with_instructions(self, messages: list[Message], tool_config: ToolConfig) -> list[Message]:
        instructions = _INSTRUCTIONS.format(
            tools=tool_lines(tool_config.tools),
            example=self._format.write([Function("function_name", {"argument_name": "value"})]),
        )
        first, *rest = messages
        if first.role != "system":
            return [Message(role="system", content=instructions), *messages]
        return [structs.replace(first, content=f"{first.content}\n\n{instructions}"), *rest]

    def _calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        calls = self._format.write([call.function for call in message.tool_calls])
        content = f"{message.content}\n{calls}" if message.content else calls
        return structs.replace(message, content=content, tool_calls=[])


def _results_as_text(messages: list[Message]) -> list[Message]:
    """Each run of results becomes one turn of the user's, so that roles still alternate."""
    turns: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            turns.append(Message(role="user", content="\n".join(results)))
        else:
            turns += run
    return turns


class RoleAdapter:
    """Rearranges messages into an order of roles that the template accepts.

    A message only ever joins its neighbour, so a growing history keeps its cached prefix.
    """

    def __init__(self, template: Renderer) -> None:
        self._template = template
        self._plain = _probe_roles(template, ToolConfig())
        self._with_tools = _probe_roles(template, ToolConfig(tools=(_TOOL,)))

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        support = self._with_tools if conversation.tool_config.tools else self._plain
        adapted = structs.replace(
            conversation, messages=_adapt_roles(conversation.messages, support)
        )
        return self._template.render(adapted, quote_arguments=quote_arguments)


class _RoleSupport(Struct, frozen=True, kw_only=True):
    """The orders of roles that a template renders as given: it neither refuses nor changes them."""

    system: bool = True
    several_systems: bool = True
    later_system: bool = True
    only_system: bool = True
    no_user: bool = True
    assistant_first: bool = True
    two_users: bool = True
    two_assistants: bool = True
    user_after_result: bool = True


def _probe_roles(template: Renderer, tool_config: ToolConfig) -> _RoleSupport:
    def places(*messages: Message) -> list[int]:
        chat = Conversation(messages=list(messages), tool_config=tool_config)
        prompt = probe(template, chat) or probe(template, chat, quote=True)
        return [prompt.find(message.content) for message in messages if message.content]

    def shows(*messages: Message) -> bool:
        found = places(*messages)
        return -1 not in found and found == sorted(found)

    if not shows(_USER, _REPLY, _USER_2):  # then its failures say nothing about roles
        return _RoleSupport()
    system = -1 not in places(_SYSTEM, _USER)
    exchange = [_USER, _CALLED, _RESULT]
    knows_results = shows(*exchange)
    if system and knows_results and tool_config.tools:  # some show it only in a final user's turn
        system = -1 not in places(_SYSTEM, *exchange)
    lead = [_SYSTEM] if system else []
    histories = [
        [_USER, _SYSTEM_2],
        [_USER, _SYSTEM_2, _USER_2],
        [_USER, _REPLY, _SYSTEM_2, _USER_2],
    ]
    histories += [[*exchange, _SYSTEM_2]] if knows_results else []
    return _RoleSupport(
        system=system,
        several_systems=shows(_SYSTEM, _SYSTEM_2, _USER),
        later_system=all(shows(*lead, *history) for history in histories),
        only_system=shows(_SYSTEM),
        no_user=shows(*lead, _REPLY),
        assistant_first=shows(_REPLY, _USER),
        two_users=shows(_USER, _USER_2),
        two_assistants=shows(_USER, _REPLY, _REPLY_2, _USER_2),
        user_after_result=not knows_results or shows(*exchange, _USER_2),
    )


def _adapt_roles(messages: list[Message], support: _RoleSupport) -> list[Message]:
    lead = list(takewhile(_is_system, messages))
    rest = messages[len(lead) :]
    if not support.later_system:
        rest = list(_without_systems(rest))
    if lead and not support.system:
        opening = rest[:1] if rest and rest[0].role == "user" else []
        lead, rest = [], [_joined([*lead, *opening], _NO_QUERY), *rest[len(opening) :]]
    elif lead and not support.several_systems:
        lead = [_joined(lead, lead[0])]
    if _needs_query(rest, support):
        rest = [_NO_QUERY, *rest]
    repeats = {"user": support.two_users, "assistant": support.two_assistants}
    turns: list[Message] = []
    for role, group in groupby(rest, lambda message: message.role):
        run = list(group)
        if role == "user" and not support.user_after_result and turns and turns[-1].role == "tool":
            turns[-1] = _joined([turns[-1], *map(_labelled, run)], turns[-1])
        else:
            turns += run if repeats.get(role, True) else [_joined(run, run[0])]
    return lead + turns


def _is_system(message: Message) -> bool:
    return message.role == "system"


def _needs_query(history: list[Message], support: _RoleSupport) -> bool:
    if not history:
        return not support.only_system
    if history[0].role != "user" and not support.assistant_first:
        return True
    return not support.no_user and all(message.role != "user" for message in history)


def _without_systems(history: list[Message]) -> Iterator[Message]:
    """Each system message joins a user's message or a result: the one before, or else the next.

    As a turn of its own it would be a new query, before which templates drop all reasoning.
    """
    parts: list[Message] = []
    target: Message | None = None
    for message in history:
        if message.role == "system":
            parts += [_labelled(message)] if message.content else []
            continue
        if parts and (target or message.role == "assistant"):
            yield _joined(parts, target or _NO_QUERY)
            parts, target = [], None
        if message.role == "assistant":
            yield message
        else:
            parts.append(message)
            target = message
    if parts:
        yield _joined(parts, target or _NO_QUERY)


def _labelled(message: Message) -> Message:
    """Marks a message's role in its text, for use inside another role's turn."""
    text = f"[Start of {message.role} message]\n{message.content}\n[End of {message.role} message]"
    return structs.replace(message, content=text)


def _joined(parts: Sequence[Message], target: Message) -> Message:
    """One message with the contents of all the parts, and the role, name and id of `target`."""
    thoughts = [part.reasoning_content for part in parts if part.reasoning_content]
    return structs.replace(
        target,
        content="\n\n".join(part.content for part in parts if part.content),
        reasoning_content="\n\n".join(thoughts) or target.reasoning_content,
        tool_calls=[call for part in parts for call in part.tool_calls],
    )
