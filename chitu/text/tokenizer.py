"""A checkpoint's tokenizer: text to ids, and each id to the bytes that it stands for."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import Any

import tokenizers

from chitu.errors import ChituError

# Vocabularies have two ways to write a raw byte. SentencePiece names it, as in <0x0A>.
_NAMED_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(_HIDDEN)
}

NO_TEXT = "This server has no tokenizer (models.tokenizer_mode=none), and takes only token ids."


class Tokenizer(ABC):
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
        self.named_tokens = named_tokens  # `bos_token` and its kin
        self.bos = vocabulary.get(named_tokens.get("bos_token", ""))
        self.eos = vocabulary.get(named_tokens.get("eos_token", ""))
        self.token_bytes = cache(self._token_bytes)
        self.special_outside = cache(self._special_outside)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        ids = self._encode(text, add_special_tokens)
        # A text that spells out its own BOS keeps just that one.
        if add_special_tokens and ids[:2] == [self.bos, self.bos]:
            own = self._encode(text, False)
            return ids[1:] if ids[1 : len(own) + 1] == own and own[:1] == [self.bos] else ids
        return ids

    def label(self, token: int) -> str:
        """A token shown alone, as in logprobs. Part of a character shows as `bytes:\\xe9`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def to_json(self) -> str | None:
        """As tokenizer.json has it, if it can be put that way. Grammars need this."""
        return None

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _name(self, token: int) -> str | None:
        """A token as the vocabulary writes it. None for a row that only pads the embedding."""

    @abstractmethod
    def _join(self, names: list[str]) -> str: ...

    def _token_bytes(self, token: int, first: bool = False) -> bytes:
        """What a token adds to a text. SentencePiece drops the space of the `first` one."""
        name = self._name(token)
        if name is None:
            return b""
        text = self._join([name]) if first else self._join(["a", name])[1:]
        # The libraries speak only in whole characters, so a part of one is read from its name.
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
    """On the tokenizers library."""

    def __init__(self, backend: tokenizers.Tokenizer, named_tokens: Mapping[str, str]) -> None:
        # Some files keep these from training, and would cut or pad prompts silently.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        super().__init__(backend.get_vocab(), backend.get_added_tokens_decoder(), named_tokens)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL and skips the offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _name(self, token: int) -> str | None:
        name: str | None = self._backend.id_to_token(token)
        return name

    def _join(self, names: list[str]) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(names)) if decoder else " ".join(names)


class SlowTokenizer(Tokenizer):
    """On a tokenizer of transformers that is written in Python, as a checkpoint's own code is."""

    def __init__(self, backend: Any, named_tokens: Mapping[str, str]) -> None:
        self._backend = backend
        vocabulary = backend.get_vocab()
        self._names: dict[int, str] = {token: name for name, token in vocabulary.items()}
        super().__init__(vocabulary, backend.added_tokens_decoder, named_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens))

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

    def _name(self, token: int) -> None:
        return None

    def _join(self, names: list[str]) -> str:
        return ""
