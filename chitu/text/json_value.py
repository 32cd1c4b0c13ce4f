"""Finds the end of a JSON value as it arrives, even of one that its writer failed to close."""

from collections.abc import Sequence

from chitu.text.reader import Reader, Reading, Sink


def json_value(reader: Reader, sink: Sink, borders: Sequence[str]) -> Reading[None]:
    """Passes one value on, unchecked. A string that never closes ends at one of the `borders`."""
    yield from reader.span(str.isspace)
    brackets: list[str] = []
    last = ""
    while character := (yield from reader.peek()):
        if character in "<`" or (character in ",]}" and not brackets):
            return  # markup after an unclosed value, or the end of a number
        if character == "{" and last == "," and brackets[-1] == "{":
            return  # no key begins so: it is the next call of a list
        sink(reader.pop(1))
        if character == '"' and not (yield from _string(reader, sink, borders)):
            return
        if character in "[{":
            brackets.append(character)
        elif character in "]}":
            brackets.pop()
        if character in '"]}' and not brackets:
            return
        last = character.strip() or last


def _string(reader: Reader, sink: Sink, borders: Sequence[str]) -> Reading[bool]:
    """Passes the rest of a string on, and tells whether it closed."""
    while found := (yield from reader.until(['"', "\\", *borders], sink)):
        if found == '"':
            sink(reader.pop(1))
            return True
        if found == "\\":
            yield from reader.peek(1)
            sink(reader.pop(2))
        elif (yield from _closes(reader)):
            borders = ()
        else:
            break
    return False


def _closes(reader: Reader) -> Reading[bool]:
    """Whether the next quote ends this string. If a word follows it, it begins another."""
    at = 0
    while (character := (yield from reader.peek(at))) != '"':
        if not character:
            return reader.cut
        at += 2 if character == "\\" else 1
    following = yield from reader.peek((yield from reader.past_space(at + 1)))
    return following in ",:]}<`"
