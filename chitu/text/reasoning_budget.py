"""Tells the engine, which sees only tokens, how to find the start and end of the reasoning."""

import re
import threading

from chitu.protocol.messages import ReasoningBudget
from chitu.text.formats import ARGUMENT_KEYS, LABEL_KEYS, NEXT_MESSAGE, ReplyLayout, ToolFormat
from chitu.text.tokenizer import Tokenizer

_NAME_BYTES = 16  # enough of a tool's name to tell it from prose, within the engine's grace tokens
_AFTER_ANALYSIS = ("<|channel|>final", "<|channel|>commentary", "<|channel|>analysis to=", "to=")


class ReasoningBudgetBuilder:
    """Builds the `ReasoningBudget` of a request with a thinking_token_budget. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._texts: dict[tuple[bytes, ...], dict[int, bytes]] = {}  # a model has two sets of tags
        self._by_text: dict[bytes, list[int]] = {}  # tokens by their text, for tools' names
        self._lock = threading.Lock()

    def compose(self, tokens: int, layout: ReplyLayout, unseen: frozenset[int]) -> ReasoningBudget:
        """`unseen` are the tokens that the reply's text leaves out."""
        fmt, tokenizer = layout.reasoning, self._tokenizer
        assert fmt
        opening, ends = _bare(fmt.open), [_bare(fmt.close)]
        closer = fmt.close
        if fmt.channels:  # what ends it is the next header, as that may open more reasoning
            ends = [_bare(NEXT_MESSAGE + rest) for rest in _AFTER_ANALYSIS]
            closer = NEXT_MESSAGE + ("<|channel|>" if layout.calls else "<|channel|>final")
        tags, names = [opening, *ends], set()
        if (calls := layout.calls) and fmt.ends_at_call:
            if starts := _starts_of_calls(calls):
                tags, ends = tags + starts, ends + starts
            else:  # names change with each request, so they stay out of the tags that are cached
                start = _bare(calls.open + calls.call_open)
                mark = _bare((calls.after_name or "") + calls.first_mark)[:1]
                offered = layout.tool_config.tools
                names = {(tool.name.encode() + mark)[:_NAME_BYTES] for tool in offered}
                tags += [start, mark]
                ends += [start + name for name in sorted(names)]
        texts = self._texts_for(tuple(tags)) | self._parts_of(names)
        closing = (
            [tokenizer.added[closer]]
            if closer in tokenizer.added
            else tokenizer.encode(closer, add_special_tokens=False)
        )
        # Straight after a word, SmolLM3 takes the tag for the end of its turn and writes a user's.
        newline = tokenizer.encode("\n", add_special_tokens=False)
        return ReasoningBudget(
            tokens=tokens,
            closing=(*newline, *closing),
            opening=b"" if layout.reasoning_open else opening,
            ends=tuple(ends),
            texts=texts | dict.fromkeys(unseen, b""),
        )

    def _texts_for(self, tags: tuple[bytes, ...]) -> dict[int, bytes]:
        """A model may spell a tag with any tokens, so the whole vocabulary is read, once."""
        with self._lock:
            if tags not in self._texts:
                overlaps = _overlapping(tags).search
                self._texts[tags] = {
                    token: data
                    for token, data in enumerate(self._tokenizer.all_bytes())
                    if overlaps(b"".join(data.split())) or not _is_whole(data)
                }
            return self._texts[tags]

    def _parts_of(self, names: set[bytes]) -> dict[int, bytes]:
        """The tokens that lie inside a name."""
        with self._lock:
            if names and not self._by_text:
                for token, data in enumerate(self._tokenizer.all_bytes()):
                    self._by_text.setdefault(b"".join(data.split()), []).append(token)
        parts = {n[a:b] for n in names for b in range(len(n) + 1) for a in range(b)}
        return {token: part for part in parts for token in self._by_text.get(part, [])}


def _bare(tag: str) -> bytes:
    return b"".join(tag.encode().split())


def _starts_of_calls(fmt: ToolFormat) -> list[bytes]:
    """What tells a call from a mention of its trigger. Nothing, where only a tool's name can."""
    opening = _bare(fmt.open + fmt.call_open)
    if fmt.after_name is None:
        # A name's opening quote counts too, as prose may show `{"name": ...}`.
        keys = (key for key in (*ARGUMENT_KEYS, *LABEL_KEYS) if key != "name")
        return [opening + b'{"name":"', *(opening + f'{{"{key}":'.encode() for key in keys)]
    return [] if opening.removesuffix(b"[") == _bare(fmt.trigger) else [opening]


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
