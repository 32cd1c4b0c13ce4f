"""Rearranges past calls and their results, for templates that are particular about them."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import count

from msgspec import structs

from chitu.text.conversation import Message

# A message, the result of each of its calls, and the results that answer none of them.
_Exchange = tuple[Message, list[Message | None], list[Message]]


def with_call_ids(messages: list[Message], pattern: str) -> list[Message]:
    """Gives calls ids of the model's own kind, and results their call's id, name and place.

    An id depends only on the calls before it, so a growing history keeps its cached prefix.
    """
    numbers, linked = count(), []

    def new_id(name: str) -> str:
        number = next(numbers)
        digest = blake2b(str(number).encode()).hexdigest()[:9]
        return pattern.format(name=name, number=number, digest=digest)

    for message, results, strays in _exchanges(messages):
        calls = [structs.replace(c, id=new_id(c.function.name)) for c in message.tool_calls]
        linked.append(structs.replace(message, tool_calls=calls))
        linked += [
            structs.replace(result, tool_call_id=call.id, name=call.function.name)
            for call, result in zip(calls, results, strict=True)
            if result
        ]
        linked += [structs.replace(s, tool_call_id=new_id(s.name or "unknown")) for s in strays]
    return linked


def one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become successive turns, each followed by its result."""
    turns: list[Message] = []
    for message, results, strays in _exchanges(messages):
        if not message.tool_calls:
            turns.append(message)
        for call, result in zip(message.tool_calls, results, strict=True):
            turns += filter(None, [structs.replace(message, tool_calls=[call]), result])
            message = Message(role="assistant", content="")
        turns += strays
    return turns


def results_in_call_order(messages: list[Message]) -> list[Message]:
    """The order in which the two functions above leave them."""
    return [
        each
        for message, results, strays in _exchanges(messages)
        for each in (message, *results, *strays)
        if each
    ]


def preamble_as_reasoning(message: Message) -> Message:
    """For a template that would put the text of a turn with calls after their results."""
    if not (message.tool_calls and message.content):
        return message
    thought = "\n\n".join(filter(None, [message.reasoning_content, message.content]))
    return structs.replace(message, content="", reasoning_content=thought)


def _exchanges(messages: list[Message]) -> Iterator[_Exchange]:
    """A result answers the call that has its id, or else the first that is left unanswered."""
    starts = [at for at, message in enumerate(messages) if not at or message.role != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=False):
        message, *following = messages[start:end]
        places: dict[str | None, list[int]] = {}
        for at, call in reversed(list(enumerate(message.tool_calls))):
            places.setdefault(call.id, []).append(at)
        results: list[Message | None] = [None] * len(message.tool_calls)
        unmatched = []
        for result in following:
            if waiting := places.get(result.tool_call_id):
                results[waiting.pop()] = result
            else:
                unmatched.append(result)
        others = iter(unmatched)
        yield message, [result or next(others, None) for result in results], list(others)
