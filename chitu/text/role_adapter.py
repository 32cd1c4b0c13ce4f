"""Merges and moves messages, for chat templates that take only some orders of roles."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from msgspec import Struct, structs

from chitu.text.conversation import Conversation, Message, ToolConfig
from chitu.text.template import (
    CALLED,
    REPLY,
    REPLY_2,
    RESULT,
    SYSTEM,
    SYSTEM_2,
    TOOL,
    USER,
    USER_2,
    Renderer,
    probe,
)

_NO_QUERY = Message(role="user", content="")


class RoleAdapter:
    """Rearranges messages into an order of roles that the template accepts.

    A message only ever joins its neighbour, so a growing history keeps its cached prefix.
    """

    def __init__(self, template: Renderer) -> None:
        self._template = template
        self._plain = _probe_roles(template, ToolConfig())
        self._with_tools = _probe_roles(template, ToolConfig(tools=(TOOL,)))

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

    if not shows(USER, REPLY, USER_2):  # then its failures say nothing about roles
        return _RoleSupport()
    system = -1 not in places(SYSTEM, USER)
    exchange = [USER, CALLED, RESULT]
    knows_results = shows(*exchange)
    if system and knows_results and tool_config.tools:  # some show it only in a final user's turn
        system = -1 not in places(SYSTEM, *exchange)
    lead = [SYSTEM] if system else []
    histories = [
        [USER, SYSTEM_2],
        [USER, SYSTEM_2, USER_2],
        [USER, REPLY, SYSTEM_2, USER_2],
    ]
    histories += [[*exchange, SYSTEM_2]] if knows_results else []
    return _RoleSupport(
        system=system,
        several_systems=shows(SYSTEM, SYSTEM_2, USER),
        later_system=all(shows(*lead, *history) for history in histories),
        only_system=shows(SYSTEM),
        no_user=shows(*lead, REPLY),
        assistant_first=shows(REPLY, USER),
        two_users=shows(USER, USER_2),
        two_assistants=shows(USER, REPLY, REPLY_2, USER_2),
        user_after_result=not knows_results or shows(*exchange, USER_2),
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
