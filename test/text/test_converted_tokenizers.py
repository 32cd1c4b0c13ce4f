"""Checkpoints without a tokenizer.json, against the libraries that their files are for."""

import base64
import json
import random
import shutil
import subprocess
import sys

import pytest
import sentencepiece as spm
import tiktoken
import tokenizers
from llguidance import LLMatcher, LLTokenizer

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.bpe import LETTER_OF
from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text.loading import load_tokenizer
from chitu.text.tokenizer import Detokenizer

WORDS = [
    *("the", "The", " quick", "HTTPServer", "camelCase", "I'll", "DON'T", "naïve", "e\u0301", "ǅ"),
    *("龜", "中文abc", "々", "かな", "Привет", "🙂", "12345", "3.14", "/", "{", '":', "...", "。"),
    *(" ", " ", " ", "   ", "\n", "\r\n\n", "\t", "\u3000"),
]
TEXTS = ["".join(random.Random(seed).choices(WORDS, k=seed % 20 + 1)) for seed in range(300)]
# As tokenization_kimi.py and tekken.json have them.
KIMI = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_CODE = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}


@pytest.fixture(scope="module")
def ranks():
    """Trained on text that is not split, so that a wrong split gives other tokens."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    letters = tokenizers.pre_tokenizers.ByteLevel
    trained.pre_tokenizer = letters(add_prefix_space=False, use_regex=False)
    options = {"vocab_size": 900, "initial_alphabet": letters.alphabet(), "show_progress": False}
    trained.train_from_iterator(TEXTS, tokenizers.trainers.BpeTrainer(**options))
    byte_of = {letter: byte for byte, letter in LETTER_OF.items()}
    return {bytes(map(byte_of.get, trained.id_to_token(rank))): rank for rank in range(900)}


def write_ranks(file, ranks):
    file.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(p), r) for p, r in ranks.items()))


def encoder(ranks, pattern):
    return tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}).encode


def load(folder, model=None, **settings):
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(ModelConfig(ckpt_dir=str(folder), **model or {}))


def check(tokenizer, encode, texts=TEXTS):
    """Its ids, its stream, and a grammar, whose forced text llguidance encodes by itself."""
    for text in texts:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert tokens == encode(text), text
        assert "".join(map(Detokenizer(tokenizer).feed, tokens)) == text
    guide = LLTokenizer(tokenizer.to_json(), eos_token=tokenizer.eos)
    matcher = LLMatcher(guide, LLMatcher.grammar_from_regex("(the|The) quick  龜12(3|4)"))
    written = []
    while (token := matcher.compute_logit_bias().rindex(200)) != tokenizer.eos:
        assert matcher.consume_token(token)
        written.append(tokenizer.token_bytes(token))
    assert b"".join(written).decode().lower()[:-1] == "the quick  龜12"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "bpe"},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": ["camelCase"]},
    ],
    ids=["llama", "gemma"],
)
def test_sentencepiece(tmp_path, options):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        spm.SentencePieceTrainer.train(
            sentence_iterator=(text for text in TEXTS if "龜" not in text),
            model_writer=file,
            vocab_size=400,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
            **options,
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tokenizer = load(tmp_path)
    original = spm.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert (tokenizer.size, tokenizer.bos, tokenizer.eos) == (400, 1, 2)
    assert tokenizer.encode("the</s>", add_special_tokens=True) == [1, *original.encode("the"), 2]
    check(tokenizer, original.encode)


@pytest.mark.slow
def test_gpt2s_vocabulary_and_merges(tmp_path):
    published = open_checkpoint("openai-community/gpt2")
    for name in ("config.json", "vocab.json", "merges.txt"):
        shutil.copy(published.hf_folder() / name, tmp_path)
    tokenizer, original = load(tmp_path), published.tokenizer()
    assert (tokenizer.size, tokenizer.eos, tokenizer.special) == (50257, 50256, {50256})
    check(tokenizer, lambda text: original.encode(text).ids)


@pytest.mark.slow
def test_llama3s_ranks_leave_the_front_without_torch(tmp_path, ranks):
    write_ranks(tmp_path / "tokenizer.model", ranks)
    script = f"""
import sys
from chitu.checkpoint import open_checkpoint
open_checkpoint({str(tmp_path)!r}).tokenizer().save({str(tmp_path / "tokenizer.json")!r})
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<|end_of_text|>"}')
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not ended.returncode and "Llama 3's way is assumed" in ended.stderr, ended.stderr
    check(load(tmp_path), encoder(ranks, LLAMA3))


@pytest.mark.parametrize("trust", [False, True])
def test_kimi_needs_none_of_its_code(tmp_path, ranks, trust):
    write_ranks(tmp_path / "tiktoken.model", ranks)
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    added = {
        "901": {"content": "[EOS]", "special": True},
        "911": {"content": "<|tool_call_begin|>", "special": False},
    }
    settings = {"auto_map": KIMI_CODE, "added_tokens_decoder": added, "eos_token": "[EOS]"}
    tokenizer = load(tmp_path, {"trust_remote_code": trust}, **settings)
    assert tokenizer.encode("<|tool_call_begin|>[EOS]", add_special_tokens=True) == [911, 901]
    assert tokenizer.special == set(range(900, 900 + 256)) - {911}
    check(tokenizer, encoder(ranks, KIMI))


def test_tekken_and_its_preprocessed_copy(tmp_path, ranks):
    names = ["<unk>", "<s>", "</s>", "[INST]"]
    content = {
        "config": {"pattern": TEKKEN, "default_vocab_size": 810, "default_num_special_tokens": 10},
        "vocab": [
            {"rank": r, "token_bytes": base64.b64encode(p).decode()} for p, r in ranks.items()
        ],
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(names)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "copy").mkdir()
    open_checkpoint(str(tmp_path)).save_metadata(tmp_path / "copy")
    tokenizer = load(tmp_path / "copy")
    assert (tokenizer.size, tokenizer.eos, tokenizer.special) == (810, 2, set(range(10)))
    assert tokenizer.encode("[INST]", add_special_tokens=True) == [1, 3]
    encode = encoder({piece: rank for piece, rank in ranks.items() if rank < 800}, TEKKEN)
    check(tokenizer, lambda text: [10 + rank for rank in encode(text)])


@pytest.mark.parametrize(
    ("files", "absent", "packages"),
    [
        ({"vocab.json": "{}", "merges.txt": ""}, ["transformers", "tiktoken"], "transformers"),
        ({"tokenizer.model": "\n"}, ["sentencepiece"], "sentencepiece"),
        ({"tokenizer.model": "\n"}, ["transformers", "google.protobuf"], "transformers protobuf"),
        ({"tokenizer.model": "IQ== 0\n"}, ["tiktoken", "sentencepiece"], "tiktoken"),
    ],
)
def test_what_to_install_is_named(tmp_path, monkeypatch, files, absent, packages):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for module in absent:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ChituError, match=f"`pip install {packages}`"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "settings", "message"),
    [
        ("vocab.json", "{}", {}, "none of .* vocab.json with merges.txt"),
        ("tokenizer.model", "version https://git-lfs.github.com", {}, "git lfs pull"),
        ("tokenizer.model", "", {"auto_map": {"AutoTokenizer": ["a.B"]}}, "trust_remote_code=true"),
        ("tiktoken.model", "IQ== 0", {}, "does not say how text is split"),
        ("tiktoken.model", "IQ== 1", {"auto_map": KIMI_CODE}, "not a tokenizer: its ranks have"),
        ("tekken.json", "{}", {}, "not a tokenizer: it lacks 'config'"),
        ("tekken.json", '{"config": {}}', {}, "too old"),
        pytest.param("tokenizer.model", "?", {}, "can't convert .*parse", marks=pytest.mark.slow),
    ],
)
def test_files_that_cannot_be_used(tmp_path, name, text, settings, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ChituError, match=message):
        load(tmp_path, **settings)
