"""Rebuilds a model's tokenizer from the `tokenizer.ggml` keys of its GGUF file."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from chitu.errors import ChituError

_NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# Chat models end a turn with one of these, and their files often fail to say so.
_ENDS_OF_TURN = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>",
    "<end_of_turn>", "<eos>", "<|end|>",
}  # fmt: skip

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def _words(digits: str, letter: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letter}]+", digits, symbols, _SPACES])


def _cased_words(digits: str, ending: str = "") -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class _PreTokenizer:
    """What a file only names. Each of the patterns splits what those before it left."""

    names: str
    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False  # a word that is a token is not built from merges
    bos: bool = False  # is added, unless the file says


_PRE_TOKENIZERS = {
    name: each
    for each in (
        _PreTokenizer("gpt-2 phi-2", (_GPT2,)),
        _PreTokenizer("mpt olmo", (_GPT2,), nfc=True),
        _PreTokenizer("smollm starcoder refact", (_DIGIT, _GPT2)),
        _PreTokenizer(
            "llama-bpe llama3 llama-v3", (_words(_THREE_DIGITS),), whole_words=True, bos=True
        ),
        _PreTokenizer("smaug-bpe glm4 glm5", (_words(_THREE_DIGITS),), whole_words=True),
        _PreTokenizer("dbrx", (_words(_THREE_DIGITS),)),
        _PreTokenizer("qwen2 deepseek-r1-qwen", (_words(_DIGIT),), nfc=True),
        _PreTokenizer("qwen35", (_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
        _PreTokenizer("deepseek-v3 joyai-llm", _DEEPSEEK),
        _PreTokenizer(
            "deepseek-coder",
            ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT),
        ),
        _PreTokenizer("tekken pixtral", (_cased_words(_DIGIT),), whole_words=True, bos=True),
        _PreTokenizer(
            "gpt-4o llama4", (_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True
        ),
    )
    for name in each.names.split()
}


class Vocabulary:
    def __init__(self, file: str, metadata: dict[str, Any]) -> None:
        self._file = file
        self._keys = keys = {k.removeprefix("tokenizer.ggml."): v for k, v in metadata.items()}
        self._tokens: list[str] = self._needed("tokens").decode()
        self._types: list[int] = keys.get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise ChituError(f"{file} is damaged: its tokens and their types differ in number")

    def named_tokens(self) -> dict[str, str]:
        return {
            f"{name}_token": self._tokens[token]
            for key, name in _NAMED.items()
            if (token := self._id(key)) is not None
        }

    def stop_tokens(self) -> list[int]:
        stated = {token for key in ("eos", "eot", "eom") if (token := self._id(key)) is not None}
        known = (token for token, text in enumerate(self._tokens) if text in _ENDS_OF_TURN)
        return sorted(stated.union(t for t in known if self._types[t] != TokenType.NORMAL))

    def tokenizer(self) -> Tokenizer:
        if (model := self._needed("model")) not in ("gpt2", "llama"):
            raise self._unknown(f"a tokenizer of the kind {model}", "gpt2 and llama")
        try:
            tokenizer, bos = self._byte_level() if model == "gpt2" else self._sentencepiece()
        except ChituError:
            raise
        except Exception as error:  # the library has no narrower type
            raise ChituError(f"{self._file} has a damaged tokenizer: {error}") from None
        special = (TokenType.CONTROL, TokenType.UNKNOWN)
        added = {*special, TokenType.USER_DEFINED}
        tokenizer.add_tokens(
            [
                AddedToken(text, special=kind in special, normalized=False)
                for text, kind in zip(self._tokens, self._types, strict=True)
                if kind in added
            ]
        )
        # An EOS that the file adds is for embedding a text, and would end a prompt.
        if self._keys.get("add_bos_token", bos) and (token := self._id("bos")) is not None:
            first = {"id": "bos", "ids": [token], "tokens": [self._tokens[token]]}
            tokenizer.post_processor = TemplateProcessing(single="bos $A", special_tokens=[first])
        return tokenizer

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        name = self._keys.get("pre", "")
        if (name, self._keys.get("general.architecture")) == ("refact", "granitemoe"):
            name = "gpt-2"  # its tokenizer is mistaken for Refact's, but leaves digits together
        if not (pre := _PRE_TOKENIZERS.get(name)):
            what = f"the pre-tokenizer {name}" if name else "no named pre-tokenizer"
            raise self._unknown(what, ", ".join(sorted(_PRE_TOKENIZERS)))
        # The writer leaves out an empty list, which only a vocabulary of single bytes has.
        has_none = "merges" not in self._keys and self._types.count(TokenType.NORMAL) <= 256
        listed = [] if has_none else self._needed("merges").decode()
        merges = [tuple(merge.split(" ")) for merge in listed]
        tokenizer = Tokenizer(BPE(self._ids(), merges, ignore_merges=pre.whole_words))
        if pre.nfc:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer, pre.bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        """It joins the two neighbours that make the best-scoring piece, which ranks the merges."""
        ids, scores = self._ids(), self._needed("scores")
        pieces = [token for token, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        merges = [
            (text[:cut], text[cut:])
            for text in map(self._tokens.__getitem__, sorted(pieces, key=lambda t: -scores[t]))
            for cut in range(1, len(text))
            if text[:cut] in ids and text[cut:] in ids
        ]
        unknown = self.named_tokens().get("unk_token")
        tokenizer = Tokenizer(
            BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        tokenizer.normalizer = spaces = normalizers.Replace(" ", "▁")
        unmarks = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._keys.get("add_space_prefix", "<start_of_turn>" not in ids):
            unmarks.append(decoders.Strip(" ", left=1))
            # A space is added after each control token too, unless the template writes that one,
            # as Mistral's do. The file has no key for this.
            if "[INST]" in ids or " [INST]" in self._keys.get("tokenizer.chat_template", ""):
                tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
            else:
                tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        tokenizer.decoder = decoders.Sequence(unmarks)
        return tokenizer, True

    def _ids(self) -> dict[str, int]:
        """Without the [PAD] entries that only fill the embedding, and have no text."""
        return {
            text: token
            for token, text in enumerate(self._tokens)
            if not (text.startswith("[PAD") and self._types[token] == TokenType.UNUSED)
        }

    def _id(self, name: str) -> int | None:
        token: int = self._keys.get(f"{name}_token_id", -1)
        return token if 0 <= token < len(self._tokens) else None

    def _needed(self, key: str) -> Any:
        if key not in self._keys:
            raise ChituError(
                f"{self._file} lacks tokenizer.ggml.{key}. Set models.tokenizer_path to a folder "
                "or Hub id that has its tokenizer"
            )
        return self._keys[key]

    def _unknown(self, what: str, known: str) -> ChituError:
        return ChituError(
            f"{self._file} has {what}, and chitu knows only {known}. Set models.tokenizer_path to "
            "the original model's folder or Hub id"
        )
