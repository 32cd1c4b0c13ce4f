"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Lets text through until a stop string ends, holding back whatever might begin one.

    The stop that ends first wins, so the result is the same however the text was split.
    If it is `kept`, the text ends with it, and nothing has to be held back.
    """

    def __init__(self, stops: Sequence[str], *, kept: bool = False) -> None:
        self.kept = kept
        self._stops = stops
        self._held = ""
        self.found: str | None = None

    def feed(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. A stop that ends in an unarmed piece is let by."""
        if not self._stops:
            return piece
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            start, self.found = match
            shown, self._held = len(self._held), ""
            return text[shown : start + len(self.found)] if self.kept else text[:start]
        safe = next(at for at in range(len(text) + 1) if self._begins_a_stop(text[at:]))
        self._held = text[safe:]
        return piece if self.kept else text[:safe]

    def flush(self) -> str:
        """The false start that was held when the text ended."""
        held, self._held = self._held, ""
        return "" if self.kept else held

    def _first_match(self, text: str) -> tuple[int, str] | None:
        """Where a stop starts, among those that end after the held text."""
        matches = [
            (start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        return min(matches, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)

    def _begins_a_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
