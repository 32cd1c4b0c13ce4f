"""Parts for rebuilding a BPE tokenizer: its merges, and the patterns that split text into words."""

from collections.abc import Container, Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

# Byte-level BPE writes a visible byte as itself, and numbers the others from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)).difference(_VISIBLE))
LETTER_OF = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(0x100 + number) for number, byte in enumerate(_HIDDEN)
}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def _words(digits: str, letter: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letter}]+", digits, symbols, _SPACES])


def _cased_words(digits: str, ending: str = "", trailing: str = "/", only: str = "") -> str:
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{trailing}]*", _SPACES])


LLAMA3, QWEN2 = _words(_THREE_DIGITS), _words(DIGIT)
QWEN35 = _words(DIGIT, r"\p{L}\p{M}")
TEKKEN = _cased_words(DIGIT)
GPT4O = _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?")
KIMI = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", "", only=r"&&[^\p{Han}]")


def merges_of(pieces: Iterable[str], vocabulary: Container[str]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the neighbours that make the best piece, so `pieces` come
    best first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]


def byte_level(
    ids: dict[str, int], merges: list[Any], patterns: Iterable[str], *, whole_words: bool
) -> Tokenizer:
    """Each pattern splits what those before it left. With `whole_words`, a word that is a token is
    not built from merges."""
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
