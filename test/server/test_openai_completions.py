import pytest

from support.server import wait_until

PROMPT = [10, 20, 30, 40]
FIXED = {"ignore_eos": True, "return_token_ids": True}


def ids(server, prompt=PROMPT, **fields):
    return [choice.token_ids for choice in server.complete(prompt, **FIXED | fields).choices]


def test_a_whole_reply(tiny):
    reply = tiny.complete(PROMPT, max_tokens=5, **FIXED)
    [choice] = reply.choices
    assert (reply.object, reply.model) == ("text_completion", tiny.openai.models.list().data[0].id)
    assert (len(choice.token_ids), choice.finish_reason, choice.logprobs) == (5, "length", None)
    assert choice.prompt_token_ids == PROMPT
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 5, 9)
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_a_stream_joins_to_the_whole_reply(tiny):
    fields = {"n": 2, "seed": 3, "max_tokens": 40, "echo": True, "logprobs": 2, **FIXED}
    whole = tiny.complete(["one", "龜 two"], **fields)
    *chunks, last = tiny.complete(
        ["one", "龜 two"], stream=True, stream_options={"include_usage": True}, **fields
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3]
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [token for part in parts for token in part.token_ids] == choice.token_ids
        assert [part.finish_reason for part in parts] == [None] * 39 + ["length"]
        for column in ("tokens", "text_offset"):
            streamed = [value for part in parts for value in getattr(part.logprobs, column)]
            assert streamed == getattr(choice.logprobs, column)


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": None}])
def test_usage_is_streamed_only_when_asked_for(tiny, options):
    chunks = list(tiny.complete(PROMPT, stream=True, stream_options=options, **FIXED))
    assert len(chunks) == 16
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)


def test_a_batch_counts_each_prompt_once(tiny):
    reply = tiny.complete([[3, 4], [5, 6, 7]], n=3, max_tokens=2, **FIXED)
    assert [choice.prompt_token_ids for choice in reply.choices] == [[3, 4]] * 3 + [[5, 6, 7]] * 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 12)


def test_seeded_choices_differ_and_repeat(tiny):
    first = ids(tiny, n=3, seed=7, temperature=2)
    assert len(set(map(tuple, first))) == 3
    assert ids(tiny, n=3, seed=7, temperature=2) == first
    assert ids(tiny, temperature=2) != ids(tiny, temperature=2)


@pytest.mark.parametrize(
    "narrow", [{"top_k": 1}, {"top_p": 1e-9}, {"top_p": 1e-3}, {"min_p": 1}, {"temperature": 1e-40}]
)
def test_sampling_narrowed_to_one_token_is_greedy(tiny, narrow):
    lead = {"logit_bias": {"77": 3}}  # random weights could tie for first place
    assert ids(tiny, **lead | narrow) == ids(tiny, temperature=0, **lead)


@pytest.mark.parametrize("top_k", [0, -1, 9999999])
def test_a_top_k_beyond_the_vocabulary_keeps_all(tiny, top_k):
    assert ids(tiny, seed=1, top_k=top_k) == ids(tiny, seed=1)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.01}]
)
def test_a_negative_penalty_makes_the_model_repeat_itself(tiny, penalty):
    plain = {"max_tokens": 100, "seed": 1}
    assert len(set(*ids(tiny, **plain | penalty))) < len(set(*ids(tiny, **plain)))


@pytest.mark.parametrize(
    ("fields", "tokens", "reason"),
    [
        ({}, [1], "stop"),
        ({"stop_with_eos": True}, [1], "stop"),
        ({"ignore_eos": True}, [1, 1, 1, 1], "length"),
        ({"stop_with_eos": False}, [1, 1, 1, 1], "length"),
        ({"min_tokens": 2}, [9, 9, 1], "stop"),
        ({"ignore_eos": True, "stop_token_ids": [1]}, [1], "stop"),
    ],
)
def test_what_ends_a_reply(tiny, fields, tokens, reason):
    eos_then_nine = {"1": 100, "9": 50}
    [choice] = tiny.complete(
        PROMPT, max_tokens=4, logit_bias=eos_then_nine, return_token_ids=True, **fields
    ).choices
    assert (choice.token_ids, choice.finish_reason) == (tokens, reason)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring_as_evaluation_harnesses_do(tiny, max_tokens):
    prompts = [list(range(3, 203)), [7]]
    for _ in ("cold", "warm"):
        reply = tiny.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
        assert reply.usage.completion_tokens == 2 * max_tokens
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
            assert len(values) == len(choice.logprobs.tokens) == len(prompt) + max_tokens
            assert values[0] is None and tops[0] is None
            for value, top in zip(values[1:], tops[1:], strict=True):
                assert value in top.values() and value <= max(top.values()) < 0


def test_a_long_prompt_is_scored(tiny):
    [choice] = tiny.complete([5, 6, 7, 8] * 2000, echo=True, logprobs=1, max_tokens=0).choices
    assert len(choice.logprobs.token_logprobs) == 8000


def test_echo_and_offsets_with_real_text(smollm):
    prompt = "Monday, Tuesday, Wednesday,"
    [choice] = smollm.complete(prompt, echo=True, logprobs=0, max_tokens=2, temperature=0).choices
    assert choice.text == f"{prompt} Thursday,"
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert choice.text[offset:].startswith(token)


@pytest.mark.parametrize("stop", ["day, Fri", ["never", "day, Fri", ""]])
def test_a_stop_string_ends_the_reply_and_frees_the_engine(smollm, stop):
    fields = {"stop": stop, "temperature": 0, "max_tokens": 900, "ignore_eos": True}
    before = smollm.metric("generated_tokens_total")
    reply = smollm.complete("Monday, Tuesday, Wednesday,", **fields)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" Thurs", "stop", "day, Fri")
    assert reply.usage.completion_tokens == 3
    chunks = smollm.complete("Monday, Tuesday, Wednesday,", stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " Thurs"
    wait_until(smollm.is_idle)
    assert smollm.metric("generated_tokens_total") - before < 900


def test_whole_numbers_may_be_written_as_floats(tiny):
    fields = {"prompt": [5.0, 6.0], "max_tokens": 2.0, "n": 2.0, "ignore_eos": True}
    assert tiny.http.post("/v1/completions", json=fields).json()["usage"]["total_tokens"] == 6
    reply = tiny.http.post("/v1/completions", json=fields | {"max_tokens": 2.5})
    assert reply.json()["error"]["param"] == "max_tokens"
    assert tiny.http.post("/v1/completions", json=fields | {"seed": "2"}).status_code == 400
    biased = tiny.complete("Hi", max_tokens=1, logit_bias=[[97.0, 100]])
    assert biased.choices[0].text == "a"


def test_spellings_that_agree_are_no_contradiction(tiny):
    fields = {"response_format": {"type": "json_object"}, "json_schema": {"const": {"a": 1}}}
    reply = tiny.complete("Hi", max_tokens=20, stop="1", stop_sequences=["1"], **fields)
    assert reply.choices[0].text == '{"a": '


def test_prompt_logprobs_have_vllms_shape_beside_those_of_echo(tiny):
    fields = {"max_tokens": 0, "echo": True, "logprobs": 1, "prompt_logprobs": 3}
    [choice] = tiny.complete("abcd", **fields).choices
    first, *entries = choice.prompt_logprobs
    assert first is None
    echoed = zip(choice.logprobs.token_logprobs[1:], choice.logprobs.top_logprobs[1:], strict=True)
    for letter, entry, (value, top) in zip("bcd", entries, echoed, strict=True):
        own = entry[str(ord(letter))]
        assert own == {"logprob": value, "rank": own["rank"], "decoded_token": letter}
        assert {each["rank"] for each in entry.values()} == {1, 2, 3, own["rank"]}
        assert len(top) <= 2
    [choice] = tiny.complete("abcd", **fields | {"logprobs": 5, "prompt_logprobs": 0}).choices
    assert list(map(len, choice.prompt_logprobs[1:])) == [1, 1, 1]


@pytest.mark.parametrize(("side", "kept"), [(None, "end"), ("left", "end"), ("right", "The")])
def test_a_truncated_prompt_is_echoed_as_it_was_kept(tiny, side, kept):
    fields = {"max_tokens": 2, "echo": True, "logprobs": 0, "temperature": 0}
    long = "The" + " long" * 40000 + " end"
    cut = tiny.complete(long, truncate_prompt_tokens=3, truncation_side=side, **fields)
    assert cut.choices == tiny.complete(kept, **fields).choices and cut.usage.prompt_tokens == 3
