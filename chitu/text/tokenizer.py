"""A checkpoint's tokenizer: text to ids, and each id to the bytes that it stands for."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Self

import tokenizers

from chitu.config.checkpoint import read_json
from chitu.errors import ChituError
from chitu.text.conversation import Conversation
from chitu.text.template import ChatTemplate

# Vocabularies have two ways to write a raw byte. SentencePiece names it, as in <0x0A>.
_NAMED_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(_HIDDEN)
}


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        named_tokens: Mapping[str, str],
        chat_template: str | None,
    ) -> None:
        # Some files keep these from training, and would cut or pad prompts silently.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._template = ChatTemplate(chat_template, named_tokens) if chat_template else None
        self._join = backend.decoder.decode if backend.decoder else " ".join

        vocabulary: dict[str, int] = backend.get_vocab()
        added = backend.get_added_tokens_decoder()
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))
        self.special = frozenset(token for token, entry in added.items() if entry.special)
        self.bos = vocabulary.get(named_tokens.get("bos_token", ""))
        self.eos = vocabulary.get(named_tokens.get("eos_token", ""))
        self.token_bytes = cache(self._token_bytes)

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = folder / "tokenizer.json"
        if not file.is_file():
            raise ChituError(
                f"{folder} has no tokenizer.json. "
                "Set models.tokenizer_path to a folder or Hub id that has one."
            )
        try:
            backend = tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
        except Exception as error:  # the library has no narrower type
            raise ChituError(f"{file} is not a tokenizer: {error}") from error

        settings: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).is_file():
                settings |= read_json(folder / name)
        _add_missing_tokens(backend, settings.get("added_tokens_decoder", {}))
        return cls(backend, _named_tokens(settings), _template_source(folder, settings))

    def render(self, conversation: Conversation) -> str:
        if self._template is None:
            raise ChituError("This model has no chat template. Send a plain prompt instead.")
        return self._template.render(conversation)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call is the one that lets go of the GIL and skips the offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # A text that spells out its own BOS keeps just that one.
        if ids[:2] == [self.bos, self.bos] and encoding.special_tokens_mask[0]:
            return ids[1:]
        return ids

    def label(self, token: int) -> str:
        """A token shown alone, as in logprobs. Part of a character shows as `bytes:\\xe9`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _token_bytes(self, token: int, first: bool = False) -> bytes:
        """What a token adds to a text. SentencePiece drops the space of the `first` one."""
        name = self._backend.id_to_token(token)
        if name is None:  # a row that only pads the embedding
            return b""
        text: str = self._join([name]) if first else self._join(["a", name])[1:]
        # The library speaks only in whole characters, so a part of one is read from its name.
        if "\ufffd" in text:
            if named := _NAMED_BYTE.fullmatch(name):
                return bytes.fromhex(named[1])
            if all(character in _BYTE_OF for character in name):
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()


def _add_missing_tokens(backend: tokenizers.Tokenizer, added: Mapping[str, Any]) -> None:
    """Some checkpoints list their newest tokens only in tokenizer_config.json."""
    for token in sorted(added, key=int):
        if backend.token_to_id(added[token]["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**added[token])])


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, each written as a string or as an object with `content`."""
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _template_source(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig")
    source: str | list[dict[str, str]] | None = settings.get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source
