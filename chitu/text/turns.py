"""Fits the order of a chat's roles to what its template accepts.

Text only ever joins its neighbour, so a growing history keeps its prefix in the cache.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from msgspec import Struct, structs

from chitu.text.conversation import Conversation, Message, Toolbox
from chitu.text.probing import CALLED, RESULT, TOOL, Renderer, probe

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
        self._plain = _find_accepted(template, Toolbox())
        self._with_tools = _find_accepted(template, Toolbox(tools=(TOOL,)))

    def render(self, conversation: Conversation, *, quote_arguments: bool = False) -> str:
        accepted = self._with_tools if conversation.toolbox.tools else self._plain
        fitted = structs.replace(conversation, messages=_fit(conversation.messages, accepted))
        return self._template.render(fitted, quote_arguments=quote_arguments)


def _find_accepted(template: Renderer, toolbox: Toolbox) -> _Accepted:
    def places(*messages: Message) -> list[int]:
        chat = Conversation(messages=list(messages), toolbox=toolbox)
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
