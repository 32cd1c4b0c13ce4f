"""Rebuilds a model's tokenizer from the `tokenizer.ggml` keys of its GGUF file."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from chitu.checkpoint import bpe
from chitu.errors import ChituError

_NAMED = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# Chat models end a turn with one of these, and their files often fail to say so.
_ENDS_OF_TURN = {
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|end|>", "<|return|>", "<|call|>",
}  # fmt: skip
# Gemma 4's control tokens that the converter marks as plain ones, so that llama.cpp prints them.
_GEMMA4_CONTROL = {
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
}  # fmt: skip


@dataclass(frozen=True)
class _PreTokenizer:
    """What a file only names. See `bpe.byte_level`."""

    names: str
    patterns: tuple[str, ...]
    nfc: bool = False
    whole_words: bool = False
    bos: bool = False  # is added, unless the file says


_PRE_TOKENIZERS = {
    name: each
    for each in (
        _PreTokenizer("gpt-2 phi-2", (bpe.GPT2,)),
        _PreTokenizer("mpt olmo", (bpe.GPT2,), nfc=True),
        _PreTokenizer("smollm starcoder refact", (bpe.DIGIT, bpe.GPT2)),
        _PreTokenizer("llama-bpe llama3 llama-v3 lfm2", (bpe.LLAMA3,), whole_words=True, bos=True),
        _PreTokenizer("smaug-bpe glm4 glm5", (bpe.LLAMA3,), whole_words=True),
        _PreTokenizer("dbrx", (bpe.LLAMA3,)),
        _PreTokenizer("qwen2 deepseek-r1-qwen", (bpe.QWEN2,), nfc=True),
        _PreTokenizer("qwen35", (bpe.QWEN35,), nfc=True),
        _PreTokenizer("deepseek-v3 joyai-llm", bpe.DEEPSEEK),
        _PreTokenizer(
            "deepseek-coder",
            ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", bpe.DIGIT),
        ),
        _PreTokenizer("kimi-k2", (bpe.KIMI,), whole_words=True),
        _PreTokenizer("tekken pixtral", (bpe.TEKKEN,), whole_words=True, bos=True),
        _PreTokenizer("gpt-4o llama4", (bpe.GPT4O,), whole_words=True),
    )
    for name in each.names.split()
}


class GgufVocabulary:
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
        ends = {
            text: token
            for token, text in enumerate(self._tokens)
            if text in _ENDS_OF_TURN and self._types[token] != TokenType.NORMAL
        }
        # In gpt-oss's format, <|end|> parts the reasoning from the answer.
        inner = {ends.get("<|end|>")} if "<|return|>" in ends else set()
        return sorted(stated.union(ends.values()) - inner)

    def tokenizer(self) -> Tokenizer:
        kinds = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        if (model := self._needed("model")) not in kinds:
            raise self._unknown(f"a tokenizer of the kind {model}", ", ".join(kinds))
        model = "gemma4" if self._keys.get("pre") == "gemma4" else model
        try:
            tokenizer, bos = kinds[model]()
        except ChituError:
            raise
        except Exception as error:  # the library has no narrower type
            raise ChituError(f"{self._file} has a damaged tokenizer: {error}") from None
        tokenizer.add_tokens(self._added_tokens(model))
        # An EOS that the file adds is for embedding a text, and would end a prompt.
        # Gemma 4 needs its BOS, though its first files say otherwise.
        bos = self._keys.get("add_bos_token", bos) or self._keys["model"] == "gemma4"
        if bos and (token := self._id("bos")) is not None:
            first = {"id": "bos", "ids": [token], "tokens": [self._tokens[token]]}
            tokenizer.post_processor = TemplateProcessing(single="bos $A", special_tokens=[first])
        return tokenizer

    def _added_tokens(self, model: str) -> list[AddedToken]:
        control = (TokenType.CONTROL, TokenType.UNKNOWN)
        # Phi-3's swallow the line break that its template writes after them. No key says so.
        strips = (model, self._keys.get("general.architecture")) == ("llama", "phi3")
        return [
            AddedToken(
                text,
                special=kind in control or (model == "gemma4" and text in _GEMMA4_CONTROL),
                normalized=False,
                rstrip=strips and text not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for text, kind in zip(self._tokens, self._types, strict=True)
            if kind in control or kind == TokenType.USER_DEFINED
        ]

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        name = self._keys.get("pre", "")
        if name == "refact" and self._keys.get("general.architecture") in ("granite", "granitemoe"):
            name = "gpt-2"  # its tokenizer is mistaken for Refact's, but leaves digits together
        if not (pre := _PRE_TOKENIZERS.get(name)):
            what = f"the pre-tokenizer {name}" if name else "no named pre-tokenizer"
            raise self._unknown(what, ", ".join(sorted(_PRE_TOKENIZERS)))
        # The writer leaves out an empty list, which only a vocabulary of single bytes has.
        has_none = "merges" not in self._keys and self._types.count(TokenType.NORMAL) <= 256
        listed = [] if has_none else self._needed("merges").decode()
        merges = [tuple(merge.split(" ")) for merge in listed]
        tokenizer = bpe.byte_level(self._ids(), merges, pre.patterns, whole_words=pre.whole_words)
        if pre.nfc:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer, pre.bos

    def _sentencepiece(self) -> tuple[Tokenizer, bool]:
        ids, scores = self._ids(), self._needed("scores")
        pieces = [token for token, kind in enumerate(self._types) if kind == TokenType.NORMAL]
        merges = bpe.merges_of(
            (self._tokens[t] for t in sorted(pieces, key=lambda t: -scores[t])), ids
        )
        prefixed = self._keys.get("add_space_prefix", "<start_of_turn>" not in ids)
        return self._with_marked_spaces(ids, merges, prefixed=prefixed), True

    def _gemma4(self) -> tuple[Tokenizer, bool]:
        """SentencePiece, with its merges listed."""
        merges = [tuple(merge.split(" ")) for merge in self._needed("merges").decode()]
        return self._with_marked_spaces(self._ids(), merges, prefixed=False), True

    def _with_marked_spaces(
        self, ids: dict[str, int], merges: list[Any], *, prefixed: bool
    ) -> Tokenizer:
        unknown = self.named_tokens().get("unk_token")
        tokenizer = Tokenizer(
            BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        tokenizer.normalizer = spaces = normalizers.Replace(" ", "▁")
        unmarks = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if prefixed:
            unmarks.append(decoders.Strip(" ", left=1))
            # A space is added after each control token too, unless the template writes that one,
            # as Mistral's do. The file has no key for this.
            if "[INST]" in ids or " [INST]" in self._keys.get("tokenizer.chat_template", ""):
                tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
            else:
                tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        tokenizer.decoder = decoders.Sequence(unmarks)
        return tokenizer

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
