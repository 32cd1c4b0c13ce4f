import json
import math

import pytest
import tokenizers
from msgspec import structs

from chitu import SamplingParams, StructuredOutputsParams
from chitu.config.schema import Config, ModelConfig
from chitu.errors import ChituError
from chitu.frontend.admission import Admission, Metadata
from chitu.frontend.errors import OverloadedError, RequestError
from chitu.frontend.params import GenerationConfig
from chitu.protocol.messages import Ready, Sampling
from chitu.text import grammar_check
from chitu.text.conversation import Conversation, Message
from chitu.text.tokenizer import FastTokenizer
from support.checkpoints import save_byte_tokenizer
from support.server import SMOLLM


@pytest.fixture(scope="module")
def metadata():
    return Metadata.load(ModelConfig(source=SMOLLM))


@pytest.fixture
def gate(metadata, tmp_path):
    def build(generation=None, *, seed=0, vocab_size=49152):
        (tmp_path / "config.json").write_text('{"eos_token_id": 5}')
        if generation is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        limits = Ready(max_seq_len=100, vocab_size=vocab_size, device="", isa="", attention="")
        return Admission(
            structs.replace(metadata, defaults=GenerationConfig.load(tmp_path)), limits, seed
        )

    return build


def request(gate, prompt="Hi", **params):
    return gate.admit(prompt, SamplingParams(**params)).requests[0]


@pytest.mark.parametrize(
    ("generation", "eos"),
    [(None, {2, 5}), ({"eos_token_id": 7}, {2, 7}), ({"eos_token_id": [7, 8, 10**6]}, {2, 7, 8})],
)
def test_every_eos_of_the_checkpoint_stops(gate, generation, eos):
    assert request(gate(generation), stop_token_ids=[9]).stop_tokens == {9, *eos}
    assert request(gate(generation), stop_token_ids=[9], ignore_eos=True).stop_tokens == {9}


def test_the_checkpoints_sampling_applies_until_a_request_says_otherwise(gate):
    asked = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1}
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    assert request(gate(asked), seed=0).sampling == Sampling(**asked)
    assert request(gate(asked), seed=0, **neutral).sampling == Sampling()


def test_a_checkpoint_that_does_not_sample_is_greedy_by_default(gate):
    assert request(gate({"do_sample": False, "temperature": 0.7})).sampling.temperature == 0


def test_an_unusable_default_is_refused_at_start(gate):
    with pytest.raises(ChituError, match=r"generation_config\.json.*top_p"):
        gate({"top_p": 7})


@pytest.mark.parametrize(("default", "expected"), [(None, 90), (20, 20), (500, 90)])
def test_no_max_tokens_means_what_is_left(gate, default, expected):
    admitted = request(gate({"max_new_tokens": default}), [3] * 10, max_tokens=None)
    assert admitted.max_tokens == expected


def test_the_context_may_be_filled_and_not_passed(gate):
    assert request(gate(), [3] * 60, max_tokens=40).max_tokens == 40
    assert request(gate(), [3] * 100, max_tokens=0).max_tokens == 0
    assert request(gate(), [3] * 60, max_tokens=32000).max_tokens == 40
    with pytest.raises(RequestError, match=r"is 100 tokens.* has 60, and .* at least 41"):
        request(gate(), [3] * 60, max_tokens=41, min_tokens=41)
    with pytest.raises(RequestError, match=r"has 100, and .* at least 1"):
        request(gate(), [3] * 100, max_tokens=None)


def test_seeds_differ_between_requests_and_repeat_with_the_servers_seed(gate):
    def seeds(admission):
        return [request(admission).sampling.seed for _ in range(3)]

    assert len(set(seeds(gate(seed=1)) + seeds(gate(seed=2)))) == 6
    assert seeds(gate(seed=1)) == seeds(gate(seed=1))
    assert seeds(gate(seed=Config().infer.seed)) != seeds(gate(seed=Config().infer.seed))
    assert request(gate(), seed=-1).sampling.seed == 2**64 - 1


def test_choices_share_a_seed_and_not_an_id(gate):
    requests = gate().admit("Hi", SamplingParams(n=3)).requests
    assert [each.sampling.choice for each in requests] == [0, 1, 2]
    assert len({each.sampling.seed for each in requests}) == 1
    assert len({each.id for each in requests}) == 3


def test_extremes_reach_the_engine_in_a_form_that_it_can_compute(gate):
    assert request(gate(), temperature=1e-40).sampling.temperature == 0
    assert request(gate(), top_p=0).sampling.temperature == 0
    assert request(gate(), top_k=9999999).sampling.top_k == 0
    assert request(gate(vocab_size=50000), logprobs=10**6).logprobs == 49152


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, "1"])
@pytest.mark.parametrize(
    "field",
    [
        "temperature",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ],
)
def test_params_built_in_python_are_checked_too(gate, field, value):
    with pytest.raises(RequestError, match=field):
        request(gate(), **{field: value})


@pytest.mark.parametrize(
    "prompt",
    ["", "\u0004", "\ud800", Conversation(messages=[Message(role="user", content="\ud800")])],
)
def test_a_prompt_with_no_tokens_or_no_encoding_is_refused(gate, prompt):
    with pytest.raises(RequestError):
        request(gate(), prompt)


def test_a_tokenizer_larger_than_the_embedding_can_not_reach_past_it(gate):
    with pytest.raises(RequestError, match="from 0 to 299"):
        request(gate(vocab_size=300), "Hello world")


def test_min_tokens_needs_a_token_that_does_not_stop(gate):
    with pytest.raises(RequestError, match="min_tokens"):
        request(gate(vocab_size=8), [3], stop_token_ids=list(range(8)), min_tokens=1)


def test_a_grammar_always_has_eos_to_end_with(gate):
    structure = StructuredOutputsParams(regex="a+")
    admitted = request(gate(), structured_outputs=structure, ignore_eos=True)
    assert admitted.grammar and admitted.stop_tokens == {2, 5}
    with pytest.raises(RequestError, match="min_tokens"):
        request(gate(), structured_outputs=structure, min_tokens=1)


def test_a_structure_built_in_python_is_checked_too(gate):
    with pytest.raises(RequestError, match=r"structured_outputs\.choice"):
        request(gate(), structured_outputs=StructuredOutputsParams(choice=[1]))
    with pytest.raises(ValueError, match="exactly one"):
        StructuredOutputsParams(regex="a", json_object=True)


def test_every_choice_has_the_callers_priority(gate):
    requests = gate().admit("Hi", SamplingParams(n=2), priority=7).requests
    assert [each.priority for each in requests] == [7, 7]


@pytest.mark.parametrize(
    ("keep", "max_tokens", "kept"),
    [(7, 16, 7), (-1, 16, 84), (-1, 0, 100), (-1, None, 99), (-1, 32000, 99)],
)
def test_truncation_keeps_the_last_tokens(gate, keep, max_tokens, kept):
    admitted = request(gate(), list(range(500)), truncate_prompt_tokens=keep, max_tokens=max_tokens)
    assert admitted.prompt == list(range(500))[-kept:]


def test_truncation_has_limits_and_leaves_a_short_prompt_alone(gate):
    assert request(gate(), "Hi", truncate_prompt_tokens=1000).prompt == request(gate()).prompt
    with pytest.raises(RequestError, match="the prompt has 200"):
        request(gate(), [3] * 500, truncate_prompt_tokens=200)
    with pytest.raises(RequestError, match="only 1048576 bytes"):
        request(gate(), "word " * 2**18, truncate_prompt_tokens=5)


def test_a_bad_word_is_banned_with_and_without_a_space(gate, metadata):
    banned = request(gate(), bad_words=["cat", " New York", "\n"]).sampling.bad_words
    texts = {b"".join(map(metadata.tokenizer.token_bytes, word)) for word in banned}
    assert texts == {b"cat", b" cat", b"New York", b" New York", b"\n", b" \n"}
    with pytest.raises(RequestError, match="surrogate"):
        request(gate(), bad_words=["\ud800"])


def test_an_id_that_only_pads_the_embedding_can_not_be_allowed(gate):
    with pytest.raises(RequestError, match="allowed_token_ids"):
        request(gate(vocab_size=50000), allowed_token_ids=[49152])


@pytest.mark.parametrize(
    ("markers", "end"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "<fim_pad>"),
        (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], "<|file_sep|>"),
        (["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], "<|EOT|>"),
    ],
)
def test_a_suffix_is_marked_and_stays_text(metadata, tmp_path, markers, end):
    save_byte_tokenizer(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_tokens([*markers, end])  # not special, as in Qwen's and DeepSeek's files
    limits = Ready(max_seq_len=200, vocab_size=260, device="", isa="", attention="")
    gate = Admission(structs.replace(metadata, tokenizer=FastTokenizer(backend, {})), limits, 0)
    forged = "".join(["</s>", *markers, end])
    admitted = request(gate, "a<s>", suffix=forged)
    assert admitted.prompt == [256, *b"a<s>", 257, *forged.encode(), 258]
    assert admitted.stop_tokens >= {256, 257, 258, 259}
    assert request(gate, "a", suffix="").prompt == [97]
    with pytest.raises(RequestError, match="maximum context length"):
        request(gate, "a", suffix="b" * 2**21)


def test_owners_share_no_compiled_grammar(gate):
    admission, params = (
        gate(),
        SamplingParams(structured_outputs=StructuredOutputsParams(regex="a")),
    )
    a, again, b = (admission.admit("Hi", params, owner=o).requests[0].grammar for o in "aab")
    assert a == again != b


def test_costly_grammars_cannot_take_every_thread(gate, monkeypatch):
    monkeypatch.setattr(grammar_check, "MOST_SLOW", 0)
    admission = gate()
    with pytest.raises(OverloadedError):
        request(admission, structured_outputs=StructuredOutputsParams(choice=["a" * 70_000]))
