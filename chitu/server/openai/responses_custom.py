"""A custom tool's input, taken out of the JSON arguments that the model writes, as they arrive."""

import json
import re
from collections.abc import Callable, Iterator

import msgspec
from msgspec import structs

from chitu.text.conversation import Event, Piece

ARGUMENT = "input"

_OPENING = re.compile(rf'\s*\{{\s*"{ARGUMENT}"\s*:\s*"')
_MAX_OPENING = 64  # characters
_HIGH, _HEX = r"\\u[dD][89abAB][0-9a-fA-F]{2}", "[0-9a-fA-F]"
_TOKEN = re.compile(
    rf"""(?P<end>")
    | (?P<unfinished>(?:{_HIGH})?\\(?:u{_HEX}{{0,3}})?\Z | {_HIGH}\Z)
    | (?P<escape>{_HIGH}\\u[dD][c-fC-F]{_HEX}{{2}} | \\u{_HEX}{{4}} | \\["\\/bfnrt])
    | [^"\\]+ | \\""",
    re.VERBOSE,
)


class CustomInput:
    """One call's. Arguments that begin in some other way are held until they end."""

    def __init__(self) -> None:
        self._held = ""
        self._opened = self._closed = False

    def feed(self, arguments: str) -> str:
        if self._closed:
            return ""
        self._held += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._held, 0, _MAX_OPENING)):
                return ""
            self._opened, self._held = True, self._held[opening.end() :]
        text, self._held = self._held, ""
        parts = []
        for token in _TOKEN.finditer(text):
            if token["end"]:
                self._closed = True
                break
            if token["unfinished"]:
                self._held = token[0]
            else:
                parts.append(_unescaped(token[0]) if token["escape"] else token[0])
        return "".join(parts)

    def finish(self) -> str:
        if self._opened or f'{{"{ARGUMENT}":'.startswith("".join(self._held.split())):
            return ""
        try:
            arguments = msgspec.json.decode(self._held, type=dict[str, object])
        except (ValueError, RecursionError):
            return self._held
        # A model may give the one argument a name of its own.
        match [arguments[ARGUMENT]] if ARGUMENT in arguments else list(arguments.values()):
            case []:
                return ""
            case [str(text)]:
                return text
        return self._held


class CustomInputs:
    """Rewrites a choice's events, so that a custom tool's pieces hold its input."""

    def __init__(self, is_custom: Callable[[str], bool]) -> None:
        self._is_custom = is_custom
        self._call: tuple[Piece, CustomInput] | None = None

    def rewrite(self, event: Event) -> Event:
        return structs.replace(event, pieces=list(self._pieces(event)))

    def _pieces(self, event: Event) -> Iterator[Piece]:
        for piece in event.pieces:
            if not (self._call and piece.continues(self._call[0])):
                yield from self._finish()
                if piece.name and self._is_custom(piece.name):
                    self._call = piece, CustomInput()
            if self._call:
                yield structs.replace(piece, text=self._call[1].feed(piece.text))
            else:
                yield piece
        if event.finish_reason:
            yield from self._finish()

    def _finish(self) -> Iterator[Piece]:
        if self._call:
            (head, reader), self._call = self._call, None
            yield Piece("call", reader.finish(), head.call)


def _unescaped(escape: str) -> str:
    """Half of a surrogate pair could not be written as UTF-8."""
    character: str = json.loads(f'"{escape}"')
    return "\ufffd" if "\ud800" <= character <= "\udfff" else character
