"""A prompt in any of its forms, as text and tokens."""

from collections.abc import Collection
from typing import TypeGuard

from msgspec import Struct

from chitu.errors import ChituError
from chitu.frontend.errors import ContextLengthError, RequestError
from chitu.frontend.images import Images
from chitu.protocol.messages import TEXT_ONLY, Image, Ready
from chitu.text.chat import INFILL_FORMATS, ChatFormat, Infill, InfillFormat
from chitu.text.conversation import Conversation
from chitu.text.tokenizer import NO_TEXT, Detokenizer, Tokenizer

Prompt = str | list[int] | Conversation

# Tokenizing takes some 200 times a text's size, so a larger one must be able to fit the context.
_MAX_COUNTED_BYTES = 2**20
_SLICE = 2**15  # characters


class Verbatim(str):
    """A text to which the tokenizer may add no special token."""


class Truncation(Struct, frozen=True):
    keep: int  # tokens, at most
    keeps_start: bool


class Prompts:
    """Renders and tokenizes prompts, and refuses those that the model can't read."""

    def __init__(
        self, tokenizer: Tokenizer, chat: ChatFormat, limits: Ready, images: Images | None = None
    ) -> None:
        self._images = images
        self._tokenizer = tokenizer
        self._chat = chat
        self._context, self._context_reason = limits.max_seq_len, limits.context_reason
        self._vocab_size = limits.vocab_size
        self.infill = InfillFormat.find(tokenizer)

    def read(
        self, prompt: Prompt, truncation: Truncation | None = None
    ) -> tuple[str | None, list[int]]:
        """Its text, unless it came as ids, and tokens that the model can read."""
        if isinstance(prompt, list):
            if len(prompt) > self._context and not truncation:
                raise self.too_long(len(prompt), f"the prompt has {len(prompt)}")
            text, tokens = None, prompt
        else:
            escaped, text, size = self._text(prompt)
            self._check_size(text, size, beyond_context=bool(truncation))
            # A template writes its own special tokens.
            tokens = self._encode(prompt, escaped, not isinstance(prompt, Conversation | Verbatim))
        if truncation and len(tokens) > truncation.keep:
            text, tokens = self._truncate(text, tokens, truncation)
        if not tokens:
            raise RequestError("The prompt has no tokens.", _field(prompt))
        self.check_ids(tokens, _field(prompt))
        return text, tokens

    def read_images(self, chat: Conversation) -> tuple[str, list[int], tuple[Image, ...]]:
        """Like `read`, for a conversation with images."""
        if not self._images:
            raise RequestError(f"This model takes no images: {TEXT_ONLY}.", "messages")
        chat, urls = self._images.marked(chat)
        escaped, text, size = self._text(chat)
        self._check_size(text, size, beyond_context=False)
        escaped, images = self._images.expand(escaped, urls, self.too_long)
        tokens = self._encode(chat, escaped, add_special_tokens=False)
        self.check_ids(tokens, "messages")
        return text, tokens, self._images.locate(tokens, images)

    def needs_images(self, prompt: Prompt) -> TypeGuard[Conversation]:
        """Whether it has images that can't be left out. They are then read or refused."""
        if not isinstance(prompt, Conversation):
            return False
        parts = [part for message in prompt.messages for part in message.images]
        if parts and self._images and self._images.enabled:
            return True
        return not all(part.stand_in for part in parts)

    def read_infill(self, prompt: Prompt, suffix: str) -> tuple[str, list[int]]:
        """Like `read`, for a fill-in-the-middle prompt."""
        if not isinstance(prompt, str):
            raise RequestError("It goes only with a prompt that is plain text.", "suffix")
        self.need_text("suffix")
        if not self.infill:
            known = ", ".join(markers[0] for markers in INFILL_FORMATS)
            raise RequestError(
                f"This model can't fill in the middle: its tokenizer has none of {known}.", "suffix"
            )
        infill = Infill(prompt, suffix, add_special_tokens=not isinstance(prompt, Verbatim))
        _, text, size = self._text(self.infill.render(infill))
        self._check_size(text, size, beyond_context=False)
        tokens = self.infill.encode(infill)
        self.check_ids(tokens, "prompt")
        return text, tokens

    def decode(self, tokens: list[int]) -> str:
        detokenizer = Detokenizer(self._tokenizer)
        return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool) -> list[int]:
        """For counting tokens: the text need not fit the context."""
        if self.needs_images(prompt):
            return self.read_images(prompt)[1]
        escaped, text, size = self._text(prompt)
        self._check_size(text, size, beyond_context=True)
        return self._encode(prompt, escaped, add_special_tokens)

    def need_text(self, param: str) -> None:
        if not self._tokenizer.has_text:
            raise RequestError(NO_TEXT, param)

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocab_size:
                last = self._vocab_size - 1
                raise RequestError(
                    f"Token ids run from 0 to {last}, and {token} is not one.", param
                )

    def too_long(self, needed: int, detail: str) -> ContextLengthError:
        return ContextLengthError(self._context, self._context_reason, needed, detail)

    def _truncate(
        self, text: str | None, tokens: list[int], truncation: Truncation
    ) -> tuple[str | None, list[int]]:
        kept = tokens[: truncation.keep] if truncation.keeps_start else tokens[-truncation.keep :]
        if text is None:
            return None, kept
        # A BOS that the tokenizer has added is no part of the text.
        added = kept[0] == self._tokenizer.bos and not text.startswith(self.decode(kept[:1]))
        return self.decode(kept[added and truncation.keeps_start :]), kept

    def _check_size(self, text: str, size: int, *, beyond_context: bool) -> None:
        """`beyond_context` if the text need not fit."""
        if beyond_context:
            if size > _MAX_COUNTED_BYTES:
                subject = f"only {_MAX_COUNTED_BYTES} bytes are counted beyond that, and this text"
                self._check_length(text, subject)
        # Few texts that fit have 8 bytes to a token, so few are tokenized twice.
        elif size > min(max(8 * self._context, _SLICE), _MAX_COUNTED_BYTES):
            self._check_length(text, "the prompt")

    def _check_length(self, text: str, subject: str) -> None:
        """Refuses a text that is certain not to fit, in little time and memory."""
        longest = self._tokenizer.longest_token
        at_least, counted = len(text) // longest, 0
        for start in range(0, len(text), _SLICE):
            if at_least > self._context:
                break
            tokens = self._tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False)
            counted += len(tokens) - longest  # a slice may break a token into its characters
            at_least = counted + max(len(text) - start - _SLICE, 0) // longest
        if at_least > self._context:
            raise self.too_long(at_least, f"{subject} has at least {at_least}")

    def _encode(self, prompt: Prompt, escaped: str, add_special_tokens: bool) -> list[int]:
        encoder = self._chat if isinstance(prompt, Conversation) else self._tokenizer
        return encoder.encode(escaped, add_special_tokens=add_special_tokens)

    def _text(self, prompt: str | Conversation) -> tuple[str, str, int]:
        """As it is tokenized, as people read it, and its size in bytes."""
        self.need_text(_field(prompt))
        try:
            escaped = prompt if isinstance(prompt, str) else self._chat.render_escaped(prompt)
            text = prompt if isinstance(prompt, str) else self._chat.unescape(escaped)
            return escaped, text, len(text.encode())
        except ChituError as error:
            raise RequestError(str(error), _field(prompt)) from None
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate.", _field(prompt)) from None


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"
