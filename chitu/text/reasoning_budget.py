"""Tells the engine, which reads no text, how to see a reply's reasoning begin and end."""

import re
import threading

from chitu.protocol.messages import ReasoningBudget
from chitu.text.formats import Layout, ToolFormat
from chitu.text.tokenizer import Tokenizer


class ReasoningBudgets:
    """Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._texts: dict[tuple[bytes, ...], dict[int, bytes]] = {}  # a model has two sets of tags
        self._reading = threading.Lock()

    def compose(self, tokens: int, layout: Layout, unseen: frozenset[int]) -> ReasoningBudget:
        """`unseen` are the tokens that the reply's text leaves out."""
        form, tokenizer = layout.reasoning, self._tokenizer
        assert form
        opening, ends = _bare(form.open), [_bare(form.close)]
        if layout.calls and form.ends_at_call:
            ends += _starts_of_calls(layout.calls)
        closing = (
            [tokenizer.added[form.close]]
            if form.close in tokenizer.added
            else tokenizer.encode(form.close, add_special_tokens=False)
        )
        return ReasoningBudget(
            tokens=tokens,
            closing=tuple(closing),
            opening=b"" if layout.reasoning_open else opening,
            ends=tuple(ends),
            texts=self._texts_for((opening, *ends)) | dict.fromkeys(unseen, b""),
        )

    def _texts_for(self, tags: tuple[bytes, ...]) -> dict[int, bytes]:
        """A model may spell a tag with any tokens, so the whole vocabulary is read, once."""
        with self._reading:
            if tags not in self._texts:
                overlaps = _overlapping(tags).search
                self._texts[tags] = {
                    token: data
                    for token, data in enumerate(self._tokenizer.all_bytes())
                    if overlaps(b"".join(data.split())) or not _is_whole(data)
                }
            return self._texts[tags]


def _bare(tag: str) -> bytes:
    return b"".join(tag.encode().split())


def _starts_of_calls(form: ToolFormat) -> list[bytes]:
    """Reasoning may mention the trigger, so markup must follow it.

    Any will do: the parser forgives slips, and a closing tag must not land inside a call.
    """
    trigger = _bare(form.trigger)
    if form.after_name is not None and trigger == _bare(form.open + form.call_open):
        return [trigger]  # a name follows, which looks like any word
    return [trigger + mark for mark in (b"<", b"{", b"[")]


def _overlapping(tags: tuple[bytes, ...]) -> re.Pattern[bytes]:
    """For a text that holds a tag, may begin or finish one, or lies inside one."""

    def any_of(parts: set[bytes]) -> bytes:
        return b"(?:" + b"|".join(map(re.escape, sorted(parts))) + b")"

    cuts = [(tag[:at], tag[at:]) for tag in tags for at in range(1, len(tag))]
    heads, tails = {head for head, _ in cuts}, {tail for _, tail in cuts}
    inner = {tail[:size] for tail in tails for size in range(len(tail))}
    return re.compile(
        rb"%b|%b\Z|\A(?:%b|%b\Z)" % tuple(map(any_of, (set(tags), heads, tails, inner)))
    )


def _is_whole(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data
