"""Tokens to text, one at a time."""

import codecs
from collections.abc import Iterable

from chitu.text.tokenizer import Tokenizer


class Detokenizer:
    """Works on bytes, so only an unfinished character is held back, and never a real U+FFFD.

    `context` is the tokens that came before. They decide whether a leading space is kept.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Iterable[int] = (),
        skipped: frozenset[int] = frozenset(),
    ) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._skipped = skipped
        self._first = skipped.issuperset(context)
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def feed(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._token_bytes(token, self._first)
        self._first = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """One U+FFFD if the text ends inside a character."""
        return self._utf8.decode(b"", final=True)
