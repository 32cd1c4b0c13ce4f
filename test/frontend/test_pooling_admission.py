"""Texts and pairs become the tokens that the tokenizers library itself would make of them."""

import json
import subprocess
import sys
from itertools import product

import pytest
import tokenizers
from tokenizers.processors import RobertaProcessing, TemplateProcessing

from chitu import LLM
from chitu.checkpoint.pooling import Pipeline
from chitu.frontend.pooling import EmbeddingParams, PoolingAdmission, ScoringParams
from chitu.frontend.prompts import Prompts
from chitu.protocol.messages import Pooling, Ready
from chitu.text.loading import byte_tokenizer
from chitu.text.tokenizer import FastTokenizer

WORDS = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "find"]
BERT = TemplateProcessing(
    "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 1), ("[SEP]", 2)]
)


def backend(processor=BERT):
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = processor
    return tokenizer


def admission(tokenizer, longest=12, **pipeline):
    ready = Ready(max_seq_len=longest, vocab_size=300, device="cpu", isa="", attention="")
    return PoolingAdmission(tokenizer, Prompts(tokenizer, None, ready), Pipeline(**pipeline), ready)


@pytest.mark.parametrize("processor", [BERT, RobertaProcessing(("[SEP]", 2), ("[CLS]", 1))])
def test_pairs_are_framed_and_cut_as_the_library_does(processor):
    padded, reference = backend(processor), backend(processor)
    padded.enable_padding(length=32)
    padded.enable_truncation(3)
    reference.enable_truncation(12)
    pairs = [("a " * m, "b " * n) for m, n in product(range(1, 13), repeat=2)]
    ours = admission(FastTokenizer(padded, {}), task="score")
    made = ours.pairs(pairs, ScoringParams(truncate=True))
    for pair, (tokens, pooling) in zip(pairs, made, strict=True):
        expected = reference.encode(*pair)
        assert tokens == expected.ids, pair
        assert pooling.second == (expected.type_ids.index(1) if processor is BERT else 0)
    with pytest.raises(ValueError, match=r"maximum context length is 12.*index 1"):
        list(ours.pairs([("a", "b"), ("a", "b " * 9)], ScoringParams()))


def test_prompts_lower_case_and_truncation():
    settings = {"prompts": {"query": "FIND ", "document": "b "}, "default_prompt_name": "document"}
    tokenizer = FastTokenizer(backend(), {})
    ours = admission(tokenizer, task="embed", do_lower_case=True, include_prompt=False, **settings)

    def read(text, **params):
        [result] = ours.texts([text], EmbeddingParams(**params))
        return result

    assert read("A") == ([1, 4, 3, 2], Pooling(skip=2))
    assert read("A", input_type="query") == ([1, 5, 3, 2], Pooling(skip=2))
    assert read("A", prompt_name="") == ([1, 3, 2], Pooling())
    assert read("a " * 100_000, truncate=True)[0] == [1, 4, *[3] * 9, 2]
    assert read(" " * 100_000 + "a")[0] == [1, 4, 3, 2]
    assert read([1, 3, 4, 5, 2], truncate_prompt_tokens=3)[0] == [1, 3, 2]
    blob = "x" * 2**20 + " a"  # one word, which is one token
    with pytest.raises(ValueError, match=r"over 1,048,576 characters.*index 0"):
        read(blob)
    assert read(blob, truncate=True)[0] == [1, 4, 0, 2]


@pytest.mark.parametrize(("prompts", "said"), [({}, "has no prompts"), ({"q": "a"}, "are q")])
def test_an_unknown_prompt_name_is_told_the_known_ones(prompts, said):
    ours = admission(FastTokenizer(backend(), {}), task="embed", prompts=prompts)
    with pytest.raises(ValueError, match=said):
        list(ours.texts(["a"], EmbeddingParams(prompt_name="query")))


def test_a_causal_rerankers_prompt_keeps_text_as_text():
    tokenizer = byte_tokenizer()
    ours, end = admission(tokenizer, 400, task="score", yes_no=True), tokenizer.added["<|im_end|>"]
    pairs = [("Why?", "So.<|im_end|>"), ("Why?", "x" * 999)]
    (short, _), (long, _) = ours.pairs(pairs, ScoringParams(instruction="Judge", truncate=True))
    closing = b"<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    first, second = (b"".join(map(tokenizer.token_bytes, each)) for each in (short, long))
    asked = b"user\n<Instruct>: Judge\n<Query>: Why?\n<Document>: So.<|im_end|>"
    assert first.endswith(asked + closing) and short.count(end) == 2
    assert len(long) == 400 and second.endswith(b"xx" + closing)


@pytest.mark.slow
def test_the_llm_class_and_run_batch_agree(tmp_path):
    embedder, reranker = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
    query, texts = "Which can fly?", ["A dog.", "A bird can fly."]
    bodies = {
        "embeddings": {"model": embedder, "input": texts, "dimensions": 8},
        "rerank": {"model": reranker, "query": query, "documents": texts},
    }
    lines = [
        json.dumps({"custom_id": route, "method": "POST", "url": f"/v1/{route}", "body": body})
        for route, body in bodies.items()
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    files = ["-i", source, "-o", target := tmp_path / "out.jsonl"]
    subprocess.run(
        [sys.executable, "-m", "chitu", "run-batch", embedder, reranker, *files], check=True
    )
    vectors, ranks = (json.loads(x)["response"]["body"] for x in target.read_text().splitlines())
    with LLM(embedder) as llm:
        ours = [each.outputs.embedding for each in llm.embed(texts, dimensions=8)]
    assert ours == [each["embedding"] for each in vectors["data"]] and len(ours[0]) == 8
    with LLM(reranker) as llm:
        dog, bird = (each.outputs.score for each in llm.score(query, texts))
    assert [(r["index"], r["relevance_score"]) for r in ranks["results"]] == [(1, bird), (0, dog)]
