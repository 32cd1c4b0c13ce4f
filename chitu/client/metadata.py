"""All that the front reads from a checkpoint."""

from dataclasses import replace
from typing import Self

from msgspec import Struct

from chitu.client.defaults import Defaults
from chitu.config.checkpoint import fetch_metadata
from chitu.config.schema import ModelConfig
from chitu.protocol.messages import Vocabulary
from chitu.text.chat import ChatFormat
from chitu.text.loading import byte_tokenizer, load_encoder, load_template, load_tokenizer
from chitu.text.tokenizer import Tokenizer


class Metadata(Struct, frozen=True):
    tokenizer: Tokenizer
    chat: ChatFormat
    defaults: Defaults

    @classmethod
    def load(cls, model: ModelConfig) -> Self:
        tokenizer = load_tokenizer(model)
        chat = ChatFormat(model, tokenizer, load_template(model) or load_encoder(model))
        return cls(tokenizer, chat, Defaults.load(fetch_metadata(model.location)))

    @classmethod
    def miniature(cls, model: ModelConfig) -> Self:
        """For debug.miniature, which reads nothing."""
        model = replace(model, chat_template=model.chat_template or "chatml")
        tokenizer = byte_tokenizer()
        defaults = Defaults(sampling={}, max_tokens=None, eos=frozenset())
        return cls(tokenizer, ChatFormat(model, tokenizer, load_template(model)), defaults)

    @property
    def eos(self) -> tuple[int, ...]:
        named = {*self.defaults.eos, self.tokenizer.eos}
        return tuple(sorted(t for t in named if t is not None and 0 <= t < self.tokenizer.size))

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer.size, self.tokenizer.to_json(), self.eos)
