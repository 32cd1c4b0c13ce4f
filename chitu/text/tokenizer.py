"""The tokenizer, from text to ids, and the incremental detokenizer, from ids back to text."""

import codecs
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import tokenizers

from chitu.checkpoint.bpe import LETTER_OF
from chitu.errors import ChituError

# Vocabularies have two ways to write a raw byte. SentencePiece names it, as in <0x0A>.
_NAMED_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE has a letter for each.
_BYTE_OF = {letter: byte for byte, letter in LETTER_OF.items()}

NO_TEXT = "This server has no tokenizer (models.tokenizer_mode=none), and takes only token ids."


class Tokenizer(ABC):
    """Knows each token's bytes, so that part of a character can be streamed or shown."""

    has_text = True

    def __init__(
        self,
        vocabulary: Mapping[str, int],
        added: Mapping[int, tokenizers.AddedToken],
        named_tokens: Mapping[str, str],
    ) -> None:
        self.size = max(vocabulary.values(), default=-1) + 1
        self.longest_token = max(map(len, vocabulary), default=1)
        self.added: dict[str, int] = {entry.content: token for token, entry in added.items()}
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.named_tokens = named_tokens  # such as `bos_token`
        self.bos = vocabulary.get(named_tokens.get("bos_token", ""))
        self.eos = vocabulary.get(named_tokens.get("eos_token", ""))
        self._unknown = vocabulary.get(named_tokens.get("unk_token", ""))
        self._control_ids = cache(self._ids_of)
        self.token_bytes = cache(self._token_bytes)
        self.special_outside = cache(self._special_outside)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids = self._encode(text, add_special_tokens)
        # A text that spells out its own BOS keeps just that one.
        if add_special_tokens and ids[:2] == [self.bos, self.bos]:
            own = self._encode(text, False)
            return ids[1:] if ids[1 : len(own) + 1] == own and own[:1] == [self.bos] else ids
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """With no special tokens added."""
        return [self._encode(text, False) for text in texts]

    def encode_parts(
        self, parts: Sequence[str], control: frozenset[str], *, add_special_tokens: bool
    ) -> list[int]:
        """`parts` alternates text and control tokens. No text is encoded as one of `control`."""
        forbidden = self._control_ids(control)
        ids = self._encode("".join(parts), False)
        if list(filter(forbidden.__contains__, ids)) != [self.added[name] for name in parts[1::2]]:
            del ids
            ids = self._encode_parts(parts, control)
        if not add_special_tokens:
            return ids
        before, after = self.frame
        has_bos = before[:1] == ids[:1] == [self.bos]
        return before[has_bos:] + ids + after

    def label(self, token: int) -> str:
        """A token shown alone, as in logprobs. Part of a character shows as `bytes:\\xe9`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def all_bytes(self) -> Iterator[bytes]:
        """The bytes of every token, in order. Unlike `token_bytes`, it caches nothing."""
        return map(self._token_bytes, range(self.size))

    def to_json(self) -> str | None:
        """The contents of a tokenizer.json, which grammars need. None if there is no such form."""
        return None

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _encode_parts(self, parts: Sequence[str], control: frozenset[str]) -> list[int]: ...

    @abstractmethod
    def _name(self, token: int) -> str | None:
        """A token as the vocabulary writes it. None for a row that only pads the embedding."""

    @abstractmethod
    def _join(self, names: list[str]) -> str: ...

    def _ids_of(self, names: frozenset[str]) -> frozenset[int]:
        return frozenset(self.added[name] for name in names)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that are added before a text, and after it."""
        framed, bare = self._encode("a", True), self._encode("a", False)
        start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        return framed[:start], framed[start + len(bare) :]

    @cached_property
    def pair_frame(self) -> tuple[list[int], list[int], list[int], bool]:
        """The special tokens before, between and after two texts, and whether the second text has
        a segment id of its own."""
        ids, is_added, segments = self._encode_pair("a", "a")
        own = [at for at, added in enumerate(is_added) if not added]
        size = len(self._encode("a", False))
        between = ids[own[size - 1] + 1 : own[size]]
        return ids[: own[0]], between, ids[own[-1] + 1 :], bool(segments[own[-1]])

    def _encode_pair(self, first: str, second: str) -> tuple[list[int], list[int], list[int]]:
        """The ids, which of them were added, and their segment ids."""
        raise ChituError(NO_TEXT)

    def _token_bytes(self, token: int, first: bool = False) -> bytes:
        """What a token adds to a text. SentencePiece drops the space of the `first` one."""
        name = self._name(token)
        if name is None:
            return b""
        text = self._join([name]) if first else self._join(["a", name])[1:]
        # The libraries decode only whole characters, so a part of one is read from its name.
        if "\ufffd" in text:
            if named := _NAMED_BYTE.fullmatch(name):
                return bytes.fromhex(named[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()

    def _special_outside(self, markup: str) -> frozenset[int]:
        """The special tokens that are no part of some markup."""
        return self.special - {token for name, token in self.added.items() if name in markup}


class FastTokenizer(Tokenizer):
    """Wraps a tokenizer of the `tokenizers` library."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        # Some files keep these from training, and would cut or pad prompts silently.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._renamed = cache(self._rename)
        super().__init__(backend.get_vocab(), backend.get_added_tokens_decoder(), named_tokens)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL and skips the offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [
            each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)
        ]

    def _encode_pair(self, first: str, second: str) -> tuple[list[int], list[int], list[int]]:
        encoding = self._backend.encode(first, second)
        return encoding.ids, encoding.special_tokens_mask, encoding.type_ids

    def _encode_parts(self, parts: Sequence[str], control: frozenset[str]) -> list[int]:
        return self._renamed(control).encode(parts)

    def _rename(self, control: frozenset[str]) -> "_Renamed":
        return _Renamed(self._backend, control, self._unknown)

    def _name(self, token: int) -> str | None:
        name: str | None = self._backend.id_to_token(token)
        return name

    def _join(self, names: list[str]) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(names)) if decoder else " ".join(names)


class _Renamed:
    """A tokenizer that shares another's model, but knows control tokens only by secret names.

    It reads a prompt in one piece, so spaces are stripped and added just as the other does it.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, control: frozenset[str], unknown: int | None
    ) -> None:
        model = backend.model
        self._backend = tokenizers.Tokenizer(model)
        self._backend.normalizer = backend.normalizer
        self._backend.pre_tokenizer = backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        self._secrets = {name: _secret_name(name) for name in control}
        names = {token: self._secrets.get(e.content, e.content) for token, e in added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        self._backend.add_tokens(
            [
                tokenizers.AddedToken(names[token], **{f: getattr(entry, f) for f in flags})
                for token, entry in added.items()
            ]
        )
        self._control = frozenset(map(self._backend.token_to_id, self._secrets.values()))
        self._original = {self._backend.token_to_id(name): [token] for token, name in names.items()}
        # A model may have a control token among its own pieces, and so make it from text.
        unknowns = (unknown, model.token_to_id(getattr(model, "unk_token", None) or ""))
        for name in control:
            if (token := model.token_to_id(name)) not in (None, *unknowns):
                self._original[token] = [t.id for letter in name for t in model.tokenize(letter)]

    def encode(self, parts: Sequence[str]) -> list[int]:
        renamed = list(parts)
        renamed[1::2] = [self._secrets[name] for name in parts[1::2]]
        ids = self._encode(renamed)
        if sum(map(self._control.__contains__, ids)) < len(parts) // 2:
            ids = self._encode(self._where_matched(renamed, parts))
        return [original for token in ids for original in self._original.get(token, (token,))]

    def _encode(self, parts: list[str]) -> list[int]:
        ids: list[int] = self._backend.encode_batch_fast(["".join(parts)])[0].ids
        return ids

    def _where_matched(self, renamed: list[str], parts: Sequence[str]) -> list[str]:
        """Some tokens count only beside a space. Elsewhere they are text, under their real name."""
        [encoding] = self._backend.encode_batch(["".join(renamed)])
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        matched = {at for token, span in spans if token in self._control for at in range(*span)}
        ends = accumulate(map(len, renamed))
        return [
            secret if end - 1 in matched else real
            for secret, real, end in zip(renamed, parts, ends, strict=True)
        ]


def _secret_name(name: str) -> str:
    """Random Yi syllables, which no normalizer changes, between the name's own end characters."""
    return name[0] + "".join(chr(0xA000 + secrets.randbelow(1024)) for _ in range(8)) + name[-1]


class SlowTokenizer(Tokenizer):
    """Wraps a transformers tokenizer that is written in Python, such as a checkpoint's own."""

    def __init__(self, backend: Any, named_tokens: Mapping[str, str]) -> None:
        self._backend = backend
        vocabulary = backend.get_vocab()
        self._names: dict[int, str] = {token: name for name, token in vocabulary.items()}
        super().__init__(vocabulary, backend.added_tokens_decoder, named_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens))

    def _encode_parts(self, parts: Sequence[str], control: frozenset[str]) -> list[int]:
        """Such a tokenizer cuts a text at its added tokens, and reads each piece on its own."""
        ordinary = sorted(self.added.keys() - control, key=len, reverse=True)
        cut = re.compile(f"({'|'.join(map(re.escape, ordinary)) or '(?!)'})")
        pieces = [
            p for at, part in enumerate(parts) for p in ([part] if at % 2 else cut.split(part))
        ]
        entries = self._backend.added_tokens_decoder
        tokens = [self.added[name] for name in pieces[1::2]]
        forbidden = self._control_ids(control) - {self._unknown}
        ids: list[int] = []
        for at, text in enumerate(pieces[::2]):
            if at and entries[tokens[at - 1]].rstrip:
                text = text.lstrip()
            if at < len(tokens) and entries[tokens[at]].lstrip:
                text = text.rstrip()
            for token in self._encode_text(text):
                # A checkpoint's code may find control tokens even though it is told not to.
                letters = self._names[token] if token in forbidden else ""
                ids += [t for letter in letters for t in self._encode_text(letter)] or [token]
            ids += tokens[at : at + 1]
        return ids

    def _encode_pair(self, first: str, second: str) -> tuple[list[int], list[int], list[int]]:
        pair = self._backend(
            first, second, return_special_tokens_mask=True, return_token_type_ids=True
        )
        return pair["input_ids"], pair["special_tokens_mask"], pair["token_type_ids"]

    def _encode_text(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": True}
        return list(self._backend.encode(text, **options)) if text else []

    def _name(self, token: int) -> str | None:
        return self._names.get(token)

    def _join(self, names: list[str]) -> str:
        if names[-1] in self.added:  # such code need not know the tokens that were added to it
            return "".join(names)
        return str(self._backend.convert_tokens_to_string(names))


class NoTokenizer(Tokenizer):
    """For clients that send and receive ids. No token has any text."""

    has_text = False

    def __init__(self, size: int) -> None:
        super().__init__({}, {}, {})
        self.size = size

    def label(self, token: int) -> str:
        return f"token_id:{token}"

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        raise ChituError(NO_TEXT)

    def _encode_parts(self, parts: Sequence[str], control: frozenset[str]) -> list[int]:
        raise ChituError(NO_TEXT)

    def _name(self, token: int) -> None:
        return None

    def _join(self, names: list[str]) -> str:
        return ""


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
