"""Prompts that ask a model to fill in the middle of a text."""

from msgspec import Struct

from chitu.text.control_tokens import control_tokens
from chitu.text.tokenizer import Tokenizer

# What stands before the prefix, between it and the suffix, and after that.
FORMATS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite 3
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
)
# A model may end the middle with any of these, though a chat's EOS is another token.
_ENDS = (
    *("<fim_pad>", "<filename>", "<reponame>", "<file_sep>", "<repo_name>", "<|end_of_text|>"),
    *("<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|endoftext|>", "<|EOT|>"),
)


class Infill(Struct, frozen=True):
    prefix: str
    suffix: str
    add_special_tokens: bool


class InfillFormat:
    def __init__(self, tokenizer: Tokenizer, markers: tuple[str, str, str]) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        names = [name for name in (*markers, *_ENDS) if name in tokenizer.added]
        self._control = control_tokens(tokenizer, " ".join(names))
        self.ends = frozenset(tokenizer.added[name] for name in names)

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "InfillFormat | None":
        matching = (markers for markers in FORMATS if tokenizer.added.keys() >= set(markers))
        return next((cls(tokenizer, markers) for markers in matching), None)

    def render(self, infill: Infill) -> str:
        return "".join(self._parts(infill))

    def encode(self, infill: Infill) -> list[int]:
        """Both texts are someone's file, so nothing in them becomes a control token."""
        return self._tokenizer.encode_parts(
            self._parts(infill), self._control, add_special_tokens=infill.add_special_tokens
        )

    def _parts(self, infill: Infill) -> list[str]:
        first, second, last = self._markers
        return ["", first, infill.prefix, second, infill.suffix, last, ""]
