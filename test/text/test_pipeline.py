from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chitu.protocol.messages import Output, TokenLogprob
from chitu.text.conversation import join
from chitu.text.pipeline import OutputPipeline, StopStrings
from chitu.text.tokenizer import Detokenizer

TURTLE = [180, 139, 246]  # 龜
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)


def run(tokenizer, steps, *, stops=(), finish="length", prompt=(), min_tokens=0, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special if skip else frozenset())
    pipeline = OutputPipeline(0, detokenizer, StopStrings(stops), min_tokens)
    events = []
    for number, tokens in enumerate(steps, 1):
        logprobs = [TokenLogprob(-token, []) for token in tokens]
        last = finish if number == len(steps) else None
        events.append(pipeline.feed(Output(id=0, tokens=tokens, logprobs=logprobs, finish=last)))
        if events[-1].finish_reason:
            break
    return events


def singly(tokens):
    return [[token] for token in tokens]


def texts(events):
    return [event.text for event in events]


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def split(items, cuts):
    bounds = [0, *sorted(cut for cut in cuts if 0 < cut < len(items)), len(items)]
    return [items[start:end] for start, end in pairwise(bounds)]


def test_a_character_in_three_tokens_arrives_whole(smollm):
    assert texts(run(smollm, singly(TURTLE))) == ["", "", "龜"]


def test_a_character_cut_by_the_limit_is_one_replacement(smollm):
    assert texts(run(smollm, singly(TURTLE[:2]))) == ["", "\ufffd"]


def test_a_real_replacement_character_is_not_held_back(smollm):
    assert texts(run(smollm, [encode(smollm, "\ufffd"), encode(smollm, "a")])) == ["\ufffd", "a"]


def test_no_part_of_a_stop_leaks_across_tokens(smollm):
    events = run(smollm, singly(encode(smollm, "one two three four")), stops=["wo th"])
    assert texts(events) == ["one", " t", ""]
    assert (events[-1].finish_reason, events[-1].stop_reason) == ("stop", "wo th")


def test_a_false_start_is_flushed_at_the_end(smollm):
    events = run(smollm, [*singly(encode(smollm, "one two")), [2]], stops=["two!"], finish="stop")
    assert texts(events) == ["one", " ", "two"]
    assert events[-1].stop_reason == 2


def test_a_stop_beats_the_length_cap_in_the_same_step(smollm):
    tokens = encode(smollm, "one two three four")
    [event] = run(smollm, [tokens], stops=["two"])
    assert (event.text, event.token_ids, event.finish_reason) == ("one ", tokens[:2], "stop")
    assert len(event.logprobs) == 2


def test_a_stop_token_is_counted_and_not_shown(smollm):
    tokens = encode(smollm, "one two")
    [event] = run(smollm, [tokens], finish="stop")
    assert (event.text, event.token_ids, event.stop_reason) == ("one", tokens, tokens[-1])


def test_stops_wait_for_min_tokens(smollm):
    tokens = encode(smollm, "x two x two x two")
    assert join(run(smollm, singly(tokens), stops=["two"], min_tokens=2)).text == "x two x "


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<|im_end|>b")])
def test_special_tokens_show_only_when_asked_for(smollm, skip, text):
    assert join(run(smollm, [encode(smollm, "a<|im_end|>b")], skip=skip)).text == text


def test_offsets_point_into_the_text(smollm):
    tokens = [*encode(smollm, "one"), *TURTLE, *encode(smollm, " two")]
    assert join(run(smollm, singly(tokens))).offsets == [0, 3, 3, 3, 4]


@seeded
@given(text=st.text("ab 龜\n", min_size=1), cut=st.integers(1, 6))
def test_sentencepiece_continues_as_the_whole_sequence_decodes(
    sentencepiece, sentencepiece_backend, text, cut
):
    tokens = sentencepiece.encode(text, add_special_tokens=True)
    prompt, output = tokens[:cut], tokens[cut:]
    before, whole = sentencepiece_backend.decode(prompt), sentencepiece_backend.decode(tokens)
    if whole.startswith(before):  # the prompt does not end inside a character
        assert before + join(run(sentencepiece, [output], prompt=prompt)).text == whole


@seeded
@given(
    text=st.text("ab 龜", min_size=1, max_size=20),
    stops=st.lists(st.text("ab 龜", min_size=1, max_size=4), max_size=3),
    cuts=st.sets(st.integers(0, 40)),
    finish=st.sampled_from(["stop", "length"]),
    min_tokens=st.integers(0, 3),
)
def test_steps_of_any_size_join_to_the_same_whole(smollm, text, stops, cuts, finish, min_tokens):
    tokens = encode(smollm, text)
    options = {"stops": stops, "finish": finish, "min_tokens": min_tokens}
    grouped = run(smollm, split(tokens, cuts), **options)
    assert join(grouped) == join(run(smollm, singly(tokens), **options))


@seeded
@given(
    text=st.text("abc", max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    cuts=st.sets(st.integers(0, 12)),
)
def test_the_first_stop_to_end_cuts_the_text_however_it_is_split(text, stops, cuts):
    expected = text
    for end in range(len(text), 0, -1):
        if ended := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(ended)]

    matcher, shown = StopStrings(stops), ""
    for piece in split(text, cuts):
        shown += matcher.feed(piece)
        if matcher.found:
            break
    assert shown + matcher.flush() == expected
