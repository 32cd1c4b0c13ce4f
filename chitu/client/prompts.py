"""A prompt in any of its forms, as text and tokens."""

from collections.abc import Collection

from chitu.client.errors import RequestError
from chitu.errors import ChituError
from chitu.text.chat import ChatFormat
from chitu.text.conversation import Conversation
from chitu.text.tokenizer import NO_TEXT, Tokenizer

Prompt = str | list[int] | Conversation

# Text that is only counted may exceed the context, but tokenizing takes 100 bytes a character.
_MAX_COUNTED_CHARACTERS = 2**22


class Verbatim(str):
    """A text to which the tokenizer may add no special token."""


class Prompts:
    def __init__(
        self, tokenizer: Tokenizer, chat: ChatFormat, context: int, vocab_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._context = context
        self._vocab_size = vocab_size

    def read(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        """Its text, unless it came as ids, and tokens that the model can read."""
        if isinstance(prompt, list):
            text, tokens = None, prompt
        else:
            text = self._text(prompt)
            # Megabytes take seconds to tokenize, and their length alone may rule them out.
            at_least = len(text) // self._tokenizer.longest_token
            if at_least > self._context:
                raise self.too_long(f"the prompt has at least {at_least}")
            # A template writes its own special tokens.
            add = not isinstance(prompt, Conversation | Verbatim)
            tokens = self._tokenizer.encode(text, add_special_tokens=add)
        if not tokens:
            raise RequestError("The prompt has no tokens.", _field(prompt))
        self.check_ids(tokens, _field(prompt))
        return text, tokens

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool) -> list[int]:
        """For a caller that only counts."""
        text = self._text(prompt)
        if len(text) > _MAX_COUNTED_CHARACTERS:
            raise RequestError(f"It is over {_MAX_COUNTED_CHARACTERS} characters.", _field(prompt))
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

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

    def too_long(self, need: str) -> RequestError:
        # Agents recognise an overflow by OpenAI's phrase, "maximum context length".
        return RequestError(f"The maximum context length is {self._context} tokens, but {need}.")

    def _text(self, prompt: str | Conversation) -> str:
        self.need_text(_field(prompt))
        try:
            text = prompt if isinstance(prompt, str) else self._chat.render(prompt)
            text.encode()
        except ChituError as error:
            raise RequestError(str(error), _field(prompt)) from None
        except UnicodeEncodeError:
            raise RequestError("The text holds a lone surrogate.", _field(prompt)) from None
        return text


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"
