"""Tokenizers that are rebuilt from GGUF files, against transformers' own."""

import json
import random

import gguf
import pytest
import regex
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from chitu.checkpoint import open_checkpoint
from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text.loading import load_tokenizer
from support.engine import SMOL
from support.gguf_files import add_tokenizer, finish
from support.llama_cpp import sources

SAMPLE = (
    "Hello, world! I'm sure THEY'LL pay $12345.678 (or ½ of 10²) on 2024-01-02.\r\n\n"
    "\t  x = y//2;  \nGröße café cafe\u0301 Привет, мир! Ελληνικά "
    "你好，世界。こんにちは カタカナ 안녕하세요 "
    "مرحبا ٣٤٥ שָׁלוֹם नमस्ते दुनिया สวัสดีครับ தமிழ் 🙂👩‍👩‍👧 \xa0\u3000    camelCaseURL <|end|>"
)
_DRAW = random.Random(0)
TEXTS = [SAMPLE] + [
    "".join(SAMPLE[at : at + 4] for at in _DRAW.choices(range(len(SAMPLE)), k=20))
    for _ in range(200)
]


def write(folder, fill, architecture="llama"):
    writer = gguf.GGUFWriter(folder / "vocabulary.gguf", architecture)
    fill(writer)
    return str(finish(writer))


def assert_same(location, original, texts=TEXTS):
    ours = open_checkpoint(location).tokenizer()
    for text in texts:
        ids = original.encode(text, add_special_tokens=False).ids
        assert ours.encode(text, add_special_tokens=False).ids == ids
    return ours


@pytest.mark.parametrize(
    ("pre", "kind"),
    [("gpt-2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer"), ("qwen35", "Qwen3_5Tokenizer")],
)
def test_byte_level_bpe(tmp_path, pre, kind):
    """The merges are learned across words, so that any other split gives other tokens."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet)
    )
    learned = json.loads(learner.to_str())["model"]
    wrapped = getattr(transformers, kind)(learned["vocab"], list(map(tuple, learned["merges"])))
    (original := wrapped.backend_tokenizer).add_special_tokens(["<|end|>"])
    ours = assert_same(
        write(tmp_path, lambda w: add_tokenizer(w, original.to_str(), pre)), original
    )
    assert ours.decode(ours.encode("你好 🙂\n").ids) == "你好 🙂\n"


@pytest.mark.slow
def test_a_published_tokenizer(tmp_path):
    original = open_checkpoint(SMOL).tokenizer()
    assert_same(write(tmp_path, lambda w: add_tokenizer(w, original.to_str(), "smollm")), original)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("phi-3", {"<|endoftext|>", "<|end|>"}),
        ("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("refact", {"<|endoftext|>"}),
    ],
)
def test_the_vocabularies_that_llama_cpp_is_tested_on(name, stops):
    """Beside each are some texts, and the ids that the model's original tokenizer gave them."""
    checkpoint = open_checkpoint(str(stem := sources() / f"models/ggml-vocab-{name}.gguf"))
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines, ours = stem.with_suffix(".gguf.out").read_text().splitlines(), checkpoint.tokenizer()
    for text, line in zip(texts[: len(lines)], lines, strict=True):
        ids = list(map(int, line.split()))
        assert ours.encode(text, add_special_tokens=False).ids == ids and ours.decode(ids) == text
    assert set(map(ours.id_to_token, checkpoint.generation_config()["eos_token_id"])) == stops
    if name == "phi-3":
        assert ours.encode("<|user|>\nHow<|end|>\n").tokens[-3:] == [
            "<|user|>\n",
            "▁How",
            "<|end|>\n",
        ]
    if name == "gemma-4":
        ids = ours.encode("<|tool_call>a").ids
        assert ours.id_to_token(ids[0]) == "<bos>" and ours.decode(ids) == "a"


def test_kimi_splits_as_its_published_pattern_does(tmp_path):
    upper, lower = (
        rf"[[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}]--\p{{Han}}]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
    )
    pattern = regex.compile(
        rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?(?:{upper}*{lower}+|{upper}+{lower}*)"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
        regex.V1,
    )
    file = write(tmp_path, lambda w: add_tokenizer(w, with_control_tokens(), "kimi-k2"))
    split = open_checkpoint(file).tokenizer().pre_tokenizer.pre_tokenize_str
    for text in [*TEXTS, "a你b ;\n/"]:
        assert [text[start:stop] for _, (start, stop) in split(text)] == pattern.findall(text)


@pytest.mark.parametrize(("architecture", "words"), [("llama", 3), ("granite", 1)])
def test_granite_is_not_split_as_refact_is(tmp_path, architecture, words):
    file = write(
        tmp_path, lambda w: add_tokenizer(w, with_control_tokens(), "refact"), architecture
    )
    assert len(open_checkpoint(file).tokenizer().pre_tokenizer.pre_tokenize_str(" 12")) == words


def with_control_tokens(*tokens):
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    tokenizer.add_special_tokens(list(tokens))
    return tokenizer.to_str()


@pytest.mark.parametrize(
    ("control", "stops"),
    [(["<|end|>", "<|user|>"], [1]), (["<|end|>", "<|start|>", "<|return|>", "<|call|>"], [3, 4])],
)
def test_phi_stops_at_its_end_token_and_gpt_oss_goes_on(tmp_path, control, stops):
    file = write(tmp_path, lambda w: add_tokenizer(w, with_control_tokens(*control), "gpt-4o"))
    assert open_checkpoint(file).generation_config()["eos_token_id"] == stops


@pytest.mark.parametrize("style", ["llama", "mistral", "gemma"])
def test_sentencepiece(tmp_path, style):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=400, limit_alphabet=90))
    control = ["<s>", "<|end|>", *["[INST]"] * (style == "mistral")]
    pieces = sorted(learner.get_vocab(), key=learner.token_to_id)
    tokens = ["<unk>", *control, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    ids = {token: number for number, token in enumerate(tokens)}
    scores = {token: -float(number) for token, number in ids.items()}
    merges = transformers.tokenization_utils_base.generate_merges(ids, scores)
    original = transformers.LlamaTokenizer(ids, merges).backend_tokenizer
    original.add_special_tokens(control)
    if style != "mistral":  # as their tokenizer.json files have it
        first = [normalizers.Prepend("▁")] * (style == "llama")
        original.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", "▁")])
        original.pre_tokenizer = None

    def fill(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_scores(list(scores.values()))
        writer.add_token_types([2] + [3] * len(control) + [6] * 256 + [1] * len(pieces))
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_add_space_prefix(style != "gemma")

    ours = assert_same(location := write(tmp_path, fill), original)
    assert ours.decode(ours.encode("你好 🙂\n").ids) == "你好 🙂\n"

    tokenizer = load_tokenizer(ModelConfig(ckpt_dir=location))
    assert tokenizer.encode("<s>a", add_special_tokens=True).count(1) == 1
    parts = ["a <|end|> b", "<|end|>", ""]
    encoded = tokenizer.encode_parts(parts, frozenset(control), add_special_tokens=True)
    assert (encoded[0], encoded[-1], encoded.count(2)) == (1, 2, 1)


@pytest.mark.parametrize(
    ("model", "pre", "message"),
    [
        ("gpt2", "novel", "has the pre-tokenizer novel, and chitu knows only"),
        ("gpt2", "", "no named pre-tokenizer"),
        ("bert", "", "a tokenizer of the kind bert"),
        ("llama", "", r"lacks tokenizer\.ggml\.scores"),
    ],
)
def test_a_tokenizer_that_we_do_not_know_is_refused(tmp_path, model, pre, message):
    def fill(writer):
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(["a"])

    with pytest.raises(ChituError, match=message):
        open_checkpoint(write(tmp_path, fill)).tokenizer()
