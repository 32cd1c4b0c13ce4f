"""Keeps a message's text from being tokenized as a control token, such as `<|im_end|>`.

Before the template sees a conversation, a random mark is inserted into anything there that spells
a control token. Those left whole in the rendered prompt are therefore the template's own. The marks
are removed before tokenizing, so a needless one changes nothing.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from itertools import groupby, takewhile
from typing import Any

from msgspec import Struct, structs

from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Message, ToolConfig
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS
from chitu.text.tokenizer import Tokenizer

# What models write themselves, whether or not a parser is set to read it. Harmony's tags delimit
# turns too, and a format's `end` opens a tool's result, so those are never a message's to write.
_REPLY_MARKUP = " ".join(
    fmt.markup.removesuffix(getattr(fmt, "end", None) or "")
    for formats in (REASONING_FORMATS, TOOL_FORMATS)
    for name, fmt in formats.items()
    if name != "harmony"
)
# Templates look for these in a message, even where they are no tokens.
_TEMPLATE_TAGS = {"<think>", "</think>", "<tool_response>", "</tool_response>"}

# What a template cuts out of a message.
_REMOVED = re.compile(r"""(?:replace|split)\(\s*(['"])(.+?)\1""", re.DOTALL)
_MAX_MARKS = 2**17  # each makes the text longer
_WINDOW = 2**16  # a search holds the GIL


def control_tokens(tokenizer: Tokenizer, written: str) -> frozenset[str]:
    """The special tokens, and the added ones that are markup in what a template has `written`."""
    markup = " ".join([written, _REPLY_MARKUP, *_TEMPLATE_TAGS, *tokenizer.named_tokens.values()])
    return frozenset(
        name
        for name, token in tokenizer.added.items()
        if name.strip() and (token in tokenizer.special or (_is_tag(name) and name in markup))
    )


def _is_tag(name: str) -> bool:
    """A template also writes words, and runs of spaces or dashes, which some vocabularies add."""
    return bool(re.search(r"[^\W_]", name) and re.search(r"[^\w\s▁]", name))


def _inline_tags(tokenizer: Tokenizer, control: Set[str], sample: str) -> set[str]:
    """Pairs such as `<code>` and `</code>` that are not special, and never delimit a turn."""
    unused = {n for n in control if tokenizer.added[n] not in tokenizer.special and n not in sample}
    pairs = ({name, "<" + name[2:]} for name in unused if name.startswith("</"))
    return {name for pair in pairs if pair <= unused for name in pair}


class ControlTokenEscaper:
    """Escapes every control token in users' and tools' text.

    System and assistant messages keep the tags that a model writes in its replies.
    """

    def __init__(
        self, tokenizer: Tokenizer, control: frozenset[str], source: str, sample: str
    ) -> None:
        """`source` is the template, and `sample` what it renders for every kind of turn."""
        self._tokenizer = tokenizer
        self._control = control
        # Digits pass through a template's filters, such as `tojson` and `upper`.
        self._mark = str(10**17 + secrets.randbelow(9 * 10**17))
        self._unmarked = re.compile(f"({_any_of(control)})(?!{self._mark})")
        names = control | _TEMPLATE_TAGS
        self._untrusted = _NameFinder(names, source)
        in_replies = {name for name in names if name in _REPLY_MARKUP}
        in_replies |= _inline_tags(tokenizer, control - _TEMPLATE_TAGS, sample)
        self._trusted = _NameFinder(names, source, in_replies)

    def escape(self, conversation: Conversation) -> Conversation:
        marks = 0

        def text(value: str, finder: _NameFinder) -> str:
            nonlocal marks
            pieces, start = [], 0
            for end in finder.find(value):
                if (marks := marks + 1) > _MAX_MARKS:
                    raise ChituError(f"The messages spell out over {_MAX_MARKS} control tokens.")
                pieces.append(value[start:end])
                start = end
            return self._mark.join([*pieces, value[start:]]) if pieces else value

        def data(value: Any) -> Any:
            if isinstance(value, str):
                return text(value, self._untrusted)
            if isinstance(value, Mapping):
                return {data(key): data(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(data, value))
            if isinstance(value, tuple):
                return tuple(map(data, value))
            if isinstance(value, Struct):
                return type(value)(**{k: data(v) for k, v in structs.asdict(value).items()})
            return value

        def message(original: Message) -> Message:
            finder = self._untrusted if original.is_untrusted else self._trusted
            return Message(
                role=original.role,
                content=text(original.content, finder),
                reasoning_content=original.reasoning_content
                and text(original.reasoning_content, finder),
                name=original.name and data(original.name),
                tool_calls=original.tool_calls and data(original.tool_calls),
                tool_call_id=original.tool_call_id and data(original.tool_call_id),
            )

        try:
            return structs.replace(
                conversation,
                messages=list(map(message, conversation.messages)),
                tool_config=ToolConfig(tools=data(conversation.tool_config.tools)),
                template_kwargs={k: data(v) for k, v in conversation.template_kwargs.items()},
            )
        except RecursionError:
            raise ChituError("A value is nested too deeply for a chat template.") from None

    def unescape(self, escaped: str) -> str:
        return escaped.replace(self._mark, "")

    def encode(self, escaped: str, *, add_special_tokens: bool) -> list[int]:
        parts = list(map(self.unescape, self._unmarked.split(escaped)))
        return self._tokenizer.encode_parts(
            parts, self._control, add_special_tokens=add_special_tokens
        )


class _NameFinder:
    """Finds where a text spells one of some names, or may do so once a template has placed it."""

    def __init__(self, names: Set[str], source: str, allowed: Set[str] = frozenset()) -> None:
        names -= allowed
        self._allowed = tuple(allowed)
        removed = {found[2].replace("\\n", "\n") for found in _REMOVED.finditer(source)}
        # Anything may come to follow a text's end, and what a template trims or cuts out of it.
        edge = rf"\s*(?:\Z|{_any_of(removed)})"
        self._starts = re.compile(_start_of(names, edge))
        self._reach = max(map(len, names), default=0) + max(map(len, removed), default=0)
        # A template may write a name's start itself, as in `'<' ~ key ~ '>'`.
        endings = {name[at:] for name in names for at in _literal_ends(name, source)}
        self._continues = re.compile(rf"\s*+(?:{_start_of(endings, edge)})")

    def find(self, text: str) -> Iterator[int]:
        """Where to insert marks: after the first character of each match."""
        begin = 0
        if found := self._continues.match(text):
            begin = found.end()
            if not text.startswith(self._allowed, begin - 1):
                yield begin
        for start in range(begin, len(text), _WINDOW):
            for found in self._starts.finditer(text, start, start + _WINDOW + self._reach):
                at = found.start()
                if at < start + _WINDOW and not text.startswith(self._allowed, at):
                    yield at + 1


def _start_of(names: Iterable[str], edge: str) -> str:
    """A regex for the first character of a name that is whole, or that goes on up to an edge."""
    choices = (
        f"{re.escape(first)}(?=(?i:{_any_of(rests)}|{_any_of(rests, begun=True)}{edge}))"
        for first, rests in _by_first(names)
    )
    return "|".join(choices) or _any_of([])


def _literal_ends(name: str, source: str) -> Iterator[int]:
    """How much of a name a template may write before it goes on with a value."""
    for at in takewhile(lambda at: name[:at] in source, range(1, len(name))):
        if re.search(re.escape(name[:at]) + r"""(?:['"]|\s*\{[{%])""", source):
            yield at


def _by_first(names: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    for first, group in groupby(sorted(filter(None, names)), lambda name: name[0]):
        yield first, [name[1:] for name in group]


def _any_of(names: Collection[str], *, begun: bool = False) -> str:
    """A regex for the longest of the names, or for any start of one. As a trie, it scales."""
    choices = [re.escape(first) + _any_of(rests, begun=begun) for first, rests in _by_first(names)]
    if begun or "" in names:
        choices.append("")
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices) or '(?!)'})"
