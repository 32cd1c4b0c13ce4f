"""Fits the order of a chat's roles to what its template accepts.

Text only ever joins its neighbour, so a growing history keeps its prefix in the cache."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

import msgspec
from msgspec import Struct, structs

from chitu.text.conversation import Conversation, Document, Function, Message, ToolConfig
from chitu.text.formats import TOOL_FORMATS, ToolFormat, to_json
from chitu.text.template import CALLED, QUESTION, RESULT, TOOL, Renderer, probe

# MERGED chitu.text.turns
# Fits the order of a chat's roles to what its template accepts.
#
# Text only ever joins its neighbour, so a growing history keeps its prefix in the cache.

_SYSTEM, _SYSTEM_2 = (Message(role="system", content=f"probe_system_{n}") for n in (1, 2))
_USER, _USER_2 = (Message(role="user", content=f"probe_user_{n}") for n in (1, 2))
_REPLY, _REPLY_2 = (Message(role="assistant", content=f"probe_reply_{n}") for n in (1, 2))
_NO_QUERY = Message(role="user", content="")


class _Accepted(Struct, frozen=True, kw_only=True):
    """What a template renders in its place, and neither refuses, drops nor moves."""

    system: bool = True
    several_systems: bool = True
    later_system: bool = True
    only_system: bool = True
    no_user: bool = True
    assistant_first: bool = True
    two_users: bool = True
    two_assistants: bool = True
    user_after_result: bool = True


class FittedTurns:
    def __init__(self, template: Renderer) -> None:
        self._template = template
        self._plain = _find_accepted(template, ToolConfig())
        self._with_tools = _find_accepted(template, ToolConfig(tools=(TOOL,)))

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        accepted = self._with_tools if conversation.tool_config.tools else self._plain
        fitted = structs.replace(conversation, messages=_fit(conversation.messages, accepted))
        return self._template.render(fitted, quote_arguments=quote_arguments)


def _find_accepted(template: Renderer, tool_config: ToolConfig) -> _Accepted:
    def places(*messages: Message) -> list[int]:
        chat = Conversation(messages=list(messages), tool_config=tool_config)
        prompt = probe(template, chat) or probe(template, chat, quote=True)
        return [prompt.find(message.content) for message in messages if message.content]

    def shows(*messages: Message) -> bool:
        found = places(*messages)
        return -1 not in found and found == sorted(found)

    if not shows(_USER, _REPLY, _USER_2):  # then its failures say nothing about roles
        return _Accepted()
    system = -1 not in places(_SYSTEM, _USER)
    lead = [_SYSTEM] if system else []
    exchange = [_USER, CALLED, RESULT]
    knows_results = shows(*exchange)
    histories = [
        [_USER, _SYSTEM_2],
        [_USER, _SYSTEM_2, _USER_2],
        [_USER, _REPLY, _SYSTEM_2, _USER_2],
    ]
    histories += [[*exchange, _SYSTEM_2]] if knows_results else []
    return _Accepted(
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


def _fit(messages: list[Message], accepted: _Accepted) -> list[Message]:
    lead = list(takewhile(lambda message: message.role == "system", messages))
    rest = messages[len(lead) :]
    if not accepted.later_system:
        rest = list(_without_systems(rest))
    if lead and not accepted.system:
        opening = rest[:1] if rest and rest[0].role == "user" else []
        lead, rest = [], [_joined([*lead, *opening], _NO_QUERY), *rest[len(opening) :]]
    elif lead and not accepted.several_systems:
        lead = [_joined(lead, lead[0])]
    if _needs_query(rest, accepted):
        rest = [_NO_QUERY, *rest]
    repeats = {"user": accepted.two_users, "assistant": accepted.two_assistants}
    turns: list[Message] = []
    for role, group in groupby(rest, lambda message: message.role):
        run = list(group)
        if role == "user" and not accepted.user_after_result and turns and turns[-1].role == "tool":
            turns[-1] = _joined([turns[-1], *map(_labelled, run)], turns[-1])
        else:
            turns += run if repeats.get(role, True) else [_joined(run, run[0])]
    return lead + turns


def _needs_query(history: list[Message], accepted: _Accepted) -> bool:
    if not history:
        return not accepted.only_system
    if history[0].role != "user" and not accepted.assistant_first:
        return True
    return not accepted.no_user and all(message.role != "user" for message in history)


def _without_systems(history: list[Message]) -> Iterator[Message]:
    """Each system message joins a user's message or a result: the one before, or else the next.

    As a turn of its own it would be a new query, before which templates drop all reasoning.
    """
    parts: list[Message] = []
    host: Message | None = None
    for message in history:
        if message.role == "system":
            parts += [_labelled(message)] if message.content else []
            continue
        if parts and (host or message.role == "assistant"):
            yield _joined(parts, host or _NO_QUERY)
            parts, host = [], None
        if message.role == "assistant":
            yield message
        else:
            parts.append(message)
            host = message
    if parts:
        yield _joined(parts, host or _NO_QUERY)


def _labelled(message: Message) -> Message:
    """For a place in another role's turn."""
    text = f"[Start of {message.role} message]\n{message.content}\n[End of {message.role} message]"
    return structs.replace(message, content=text)


def _joined(parts: Sequence[Message], host: Message) -> Message:
    """One message with all that the parts say, and the role, name and id of the host."""
    thoughts = [part.reasoning_content for part in parts if part.reasoning_content]
    return structs.replace(
        host,
        content="\n\n".join(part.content for part in parts if part.content),
        reasoning_content="\n\n".join(thoughts) or host.reasoning_content,
        tool_calls=[call for part in parts for call in part.tool_calls],
    )


# MERGED chitu.text.tool_prompt
# Gets tools, past calls and their results into the prompt, whatever the template leaves out.

_INSTRUCTIONS = """\
You can call the functions below. Each line describes one, with a JSON schema for its arguments.

{tools}

When a function would help, call it by writing this, with the real name and arguments:

{example}

Its result will come back in the next turn. When none would help, just answer."""


class ToolPrompt:
    """Leaves to the template what it writes in the format that is parsed, and words the rest."""

    def __init__(
        self, template: Renderer, form: ToolFormat | None, *, takes_tools: bool = False
    ) -> None:
        """If it is known that it `takes_tools`, its failure on them is an error to pass on."""
        self.template = template
        self._form = form or TOOL_FORMATS["hermes"]
        trigger = form.trigger if form else ""

        offer = probe(
            template, Conversation(messages=[QUESTION], tool_config=ToolConfig(tools=(TOOL,)))
        )
        self._lists_tools = TOOL.name in offer and trigger in offer if offer else takes_tools

        exchange = Conversation(messages=[QUESTION, CALLED, RESULT])
        history = probe(template, exchange)
        # One that wants text either fails on a mapping or prints it as Python does.
        self._quote = "probe_value" not in history or "'probe_value'" in history
        history = probe(template, exchange, quote=self._quote) or history
        self._writes_calls = "probe_value" in history and trigger in history
        self.knows_tools = self._lists_tools or self._writes_calls
        # Many templates print any role, even one that their model has never seen.
        self._writes_results = self.knows_tools and RESULT.content in history

    def render(self, conversation: Conversation) -> str:
        messages, tool_config = conversation.messages, conversation.tool_config
        if tool_config.tools and not self._lists_tools:
            messages, tool_config = self._with_instructions(messages, tool_config), ToolConfig()
        if not self._writes_calls:
            messages = [self._calls_as_text(message) for message in messages]
        if not self._writes_results:
            messages = _results_as_text(messages)
        adapted = structs.replace(conversation, messages=messages, tool_config=tool_config)
        return self.template.render(adapted, quote_arguments=self._quote)

    def sample(self) -> str:
        """Prompts with every kind of turn, which show even markers that are put together."""
        system = Message(role="system", content="?")
        reply = Message(role="assistant", content="?", reasoning_content="?")
        chats = [[QUESTION], [system, QUESTION], [QUESTION, reply, QUESTION, reply]]
        chats.append([QUESTION, CALLED, RESULT, reply, QUESTION])
        switches = [{"thinking": on, "enable_thinking": on} for on in (False, True)]
        return "".join(
            probe(
                self.template,
                Conversation(messages=messages, tool_config=tool_config, template_kwargs=kwargs),
                quote=self._quote,
            )
            for messages in chats
            for tool_config in (ToolConfig(), ToolConfig(tools=(TOOL,)))
            for kwargs in switches
        )

    def _with_instructions(self, messages: list[Message], tool_config: ToolConfig) -> list[Message]:
        instructions = _INSTRUCTIONS.format(
            tools="\n".join(to_json(msgspec.to_builtins(tool)) for tool in tool_config.tools),
            example=self._form.write([Function("function_name", {"argument_name": "value"})]),
        )
        first, *rest = messages
        if first.role != "system":
            return [Message(role="system", content=instructions), *messages]
        return [structs.replace(first, content=f"{first.content}\n\n{instructions}"), *rest]

    def _calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        calls = self._form.write([call.function for call in message.tool_calls])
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


# MERGED chitu.text.documents
# Gets a chat's documents into its prompt, whether or not the template has a place for them.


def place_documents(conversation: Conversation, template: Renderer) -> Conversation:
    """As the template's variable, or else as a user's words. Both are kept from control tokens."""
    documents, messages = conversation.documents, conversation.messages
    if not documents:
        return conversation
    if _shows_each(template, conversation):
        kwargs = conversation.template_kwargs | {"documents": documents}
        return structs.replace(conversation, documents=[], template_kwargs=kwargs)
    listed = (_as_text(number, document) for number, document in enumerate(documents, 1))
    text = "\n\n".join(["Use these documents where they help.", *listed, "[End of documents]"])
    at = next((at for at, said in enumerate(messages) if said.role != "system"), len(messages))
    lead, rest = messages[:at], messages[at:]
    if rest and rest[0].role == "user":
        rest[0] = structs.replace(rest[0], content=f"{text}\n\n{rest[0].content}")
    else:
        rest.insert(0, Message(role="user", content=text))
    return structs.replace(conversation, documents=[], messages=lead + rest)


def _shows_each(template: Renderer, conversation: Conversation) -> bool:
    """A template reads the keys that it knows, and these documents may have others."""
    shapes = dict.fromkeys(map(tuple, conversation.documents))
    samples = [dict.fromkeys(keys, f"probe_document_{n}") for n, keys in enumerate(shapes)]
    kwargs = conversation.template_kwargs | {"documents": samples}
    prompt = probe(template, Conversation(messages=[QUESTION], template_kwargs=kwargs))
    return len(set(re.findall(r"probe_document_\d+", prompt))) >= len(samples)


def _as_text(number: int, document: Document) -> str:
    lines = (f"{key}: {value}" for key, value in document.items())
    return "\n".join([f"[Document {number}]", *lines])
