"""Fields that clients of other engines send."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest

from chitu.server.fields import FIELD_RULES, Alias, Ignored, Unsupported
from chitu.server.serving import WarnOnce
from support.server import wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, GENERATE = "/v1/responses", "/v1/messages", "/generate"
PAGE = Path(__file__).parents[2] / "docs/fields.md"
SCHEMA = {"const": {"a": 1}}

every_route = pytest.mark.parametrize("route", [CHAT, COMPLETIONS, RESPONSES, MESSAGES, GENERATE])


def post(server, route, fields, prompt="Hi"):
    fields = {"max_tokens": 12, "seed": 0} | fields
    turns = [{"role": "user", "content": prompt}]
    body = {
        CHAT: {"messages": turns} | fields,
        COMPLETIONS: {"prompt": prompt} | fields,
        RESPONSES: {"input": prompt} | fields,
        MESSAGES: {"messages": turns} | fields,
        GENERATE: {"text": prompt, "sampling_params": fields},
    }[route]
    return server.http.post(route, json=body)


def text(server, route, fields):
    reply = post(server, route, fields)
    assert reply.status_code == 200, reply.text
    match reply.json():
        case (
            {"choices": [{"message": {"content": said}} | {"text": said}]}
            | {"output": [{"content": [{"text": said}]}]}
            | {"content": [{"text": said}]}
            | {"text": said}
        ):
            return said
    raise AssertionError(reply.text)


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@every_route
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"ebnf": 'root ::= "yes"'}, "yes"),
        ({"regex": "a{3}"}, "aaa"),
        ({"regex": "a{3}", "guided_regex": "a{3}", "grammar": ""}, "aaa"),
        ({"regex": "a{3}", "response_format": {"type": "text"}, "structured_outputs": {}}, "aaa"),
        ({"json_schema": SCHEMA}, '{"a": 1}'),
        ({"json_schema": json.dumps(SCHEMA)}, '{"a": 1}'),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, '{"a": 1}'),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, '{"a": 1}'),
        ({"structured_outputs": {"regex": "b", "disable_any_whitespace": False}}, "b"),
        ({"allowed_token_ids": [97]}, "a" * 12),
        ({"allowed_token_ids": [97, 98], "bad_words": ["b"], "min_tokens": 3}, "a" * 12),
        ({"regex": "[ab]{3}", "allowed_token_ids": [98]}, "bbb"),
        ({"regex": "[ab]{3}", "bad_words": ["aa", "bb"], "logit_bias": {"97": 100}}, "aba"),
    ],
    ids=str,
)
def test_a_constraint_is_enforced(tiny, route, fields, expected):
    assert text(tiny, route, fields) == expected


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_new_tokens": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"n_predict": -1, "max_tokens": 3}, {"max_tokens": 3}),
        ({"n_predict": -1, "regex": "a{20}"}, {"max_tokens": 99, "regex": "a{20}"}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"n_probs": 2}, {"logprobs": 2}),
        ({"repeat_penalty": 0.01}, {"repetition_penalty": 0.01}),
        ({"seed": None, "sampling_seed": 5}, {"seed": 5}),
        ({"logit_bias": [[97, 100], [98, 100], [98, False]]}, {"logit_bias": {"97": 100}}),
        (
            {"logit_bias": {"1": 100}, "min_new_tokens": 3},
            {"logit_bias": {"1": 100}, "min_tokens": 3},
        ),
        (
            {"regex": "abc", "stop": "b", "no_stop_trim": True},
            {"regex": "abc", "stop": "b", "include_stop_str_in_output": True},
        ),
        ({"regex": "abc", "stop_sequences": ["b"]}, {"regex": "abc", "stop": "b"}),
    ],
    ids=str,
)
def test_another_spelling_gives_the_same_answer(tiny, theirs, ours):
    def answer(fields):
        reply = tiny.complete("Hi", **{"seed": 0, "return_token_ids": True} | fields)
        return [(c.text, c.token_ids, c.logprobs and c.logprobs.tokens) for c in reply.choices]

    assert answer(theirs) == answer(ours) != answer({})


def test_a_seed_of_minus_one_is_drawn(tiny):
    fields = {"seed": -1, "temperature": 100, "ignore_eos": True, "regex": "[a-z]{12}"}
    assert text(tiny, COMPLETIONS, fields) != text(tiny, COMPLETIONS, fields)


@every_route
@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 2, "n_predict": 3},
        {"repetition_penalty": 1.1, "repeat_penalty": 1.2},
        {"regex": "a", "grammar": 'root ::= "a"'},
        {"ignore_eos": True, "stop_with_eos": True},
    ],
    ids=str,
)
def test_spellings_that_disagree_are_both_named(tiny, route, fields):
    first, second = fields
    assert refusal(post(tiny, route, fields)) == f"{second}: It contradicts {first}."


@every_route
@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 0.9},
        {"mirostat": 2},
        {"top_n_sigma": 1},
        {"adaptive_target": 0},
        {"samplers": ["temperature", "top_k"]},
        {"repeat_last_n": 0},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"spaces_between_special_tokens": False},
        {"separate_reasoning": False},
        {"reasoning_budget_message": "Enough.", "thinking_token_budget": 0},
        {"suffix": "a"},
        {"web_search_options": {}},
        {"lora": [{"id": 0, "scale": 1}]},
        {"stop_regex": "a"},
        {"reasoning": {"exclude": True}},
        {"stream_options": {"include_internal_content": True}},
        {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
        {"structured_outputs": {"regex": "a", "novelty": True}},
    ],
    ids=str,
)
def test_what_would_change_the_answer_is_refused(tiny, route, fields):
    assert refusal(post(tiny, route, fields)).startswith(next(iter(fields)))


@pytest.mark.parametrize(
    ("route", "body", "name"),
    [
        (GENERATE, {"text": "Hi"}, "temperature"),
        (GENERATE, {"text": "Hi"}, "add_special_tokens"),
        (MESSAGES + "/count_tokens", {"messages": [{"role": "user", "content": "Hi"}]}, "thinking"),
    ],
)
def test_a_field_in_the_wrong_place_or_shape_is_refused(tiny, route, body, name):
    assert refusal(tiny.http.post(route, json=body | {name: False})).startswith(name)


@every_route
def test_a_front_ends_neutral_settings_change_nothing(tiny, route):
    neutral = {"typical_p": 1.0, "mirostat": 0, "dry_multiplier": 0.0, "xtc_probability": 0}
    neutral |= {"top_n_sigma": -1, "adaptive_target": -0.01, "n_probs": 0, "grammar": ""}
    neutral |= {"repeat_penalty": 1, "repeat_last_n": 64, "logit_bias": [], "lora": []}
    neutral |= {"mirostat_tau": 5, "dry_base": 1.75, "xtc_threshold": 0.1, "cache_prompt": True}
    order = "penalties dry top_n_sigma top_k typ_p top_p min_p xtc temperature"
    plain = {"guided_regex": "[a-z]{9}"}
    assert text(tiny, route, plain | neutral | {"samplers": order.split()}) == text(
        tiny, route, plain
    )


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (
            RESPONSES,
            {
                "store": False,
                "prompt_cache_key": "k",
                "include": ["reasoning.encrypted_content"],
                "reasoning": {"effort": "none", "summary": "auto"},
                "text": {"verbosity": "low"},
                "client_metadata": {"a": "b"},
            },
        ),
        (
            MESSAGES,
            {
                "metadata": {"user_id": "u"},
                "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
                "thinking": {"type": "enabled", "budget_tokens": 1024, "display": "omitted"},
                "output_config": {"effort": "high"},
            },
        ),
        (CHAT, {"store": True, "user": "u", "metadata": {"a": "b"}, "service_tier": "auto"}),
    ],
    ids=["Codex", "Claude Code", "chat"],
)
def test_what_agents_send_passes_quietly(tiny, route, fields):
    before = tiny.log.count("is unknown")
    assert post(tiny, route, fields).status_code == 200
    assert tiny.log.count("is unknown") == before


def test_salts_of_each_spelling_keep_caches_apart(tiny):
    prompt = "A prompt that is long enough to fill some pages. " * 12

    def cached(inner=(), **outer):
        body = {"text": prompt, "sampling_params": {"max_new_tokens": 1, **dict(inner)}} | outer
        return tiny.http.post(GENERATE, json=body).json()["meta_info"]["cached_tokens"]

    assert not cached() and cached()
    assert not cached(cache_salt="a") and cached({"cache_salt": "a"})
    assert not cached(extra_key="b") and cached(extra_key=["b"])
    assert not cached(cache_salt="a", extra_key="b")
    for salts, shared in [
        ({"cache_salt": "a", "extra_key": "b"}, True),
        ({"extra_key": "c"}, False),
    ]:
        usage = tiny.complete(prompt, max_tokens=1, **salts).usage
        assert bool(usage.prompt_tokens_details.cached_tokens) is shared


def test_an_unknown_field_is_logged_once_without_its_value(tiny):
    fields = {"flavour\n": "secret", "stream_options": {"colour": "secret"}}
    for route in (CHAT, CHAT, MESSAGES, GENERATE):
        assert post(tiny, route, fields).status_code == 200
    post(tiny, CHAT, {"z" * 1000: 1})
    wait_until(lambda: repr("z" * 64) in tiny.log)
    assert tiny.log.count(r"'flavour\n'") == tiny.log.count("'stream_options.colour'") == 1
    assert "secret" not in tiny.log


def test_only_so_many_names_are_logged(caplog):
    unknown = WarnOnce("%r is unknown.")
    for start in (0, 200, 400):
        unknown.log(f"field{n}" for n in range(start, start + 200))
    assert len(caplog.messages) == 256 and "No more" in caplog.messages[-1]


def test_the_manual_lists_every_rule():
    listed, accepted = defaultdict(set), defaultdict(list)
    for section in PAGE.read_text().split("\n## "):
        for first, second in re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE):
            for name in re.findall(r"`(.*?)`", first):
                listed[section.partition("\n")[0]].add(name)
                accepted[name].append(second)
    sections = {"Honoured": Alias, "Refused": Unsupported, "Passed over": Ignored}
    for heading, kind in sections.items():
        rows = [row for row in FIELD_RULES if isinstance(row, kind)]
        assert listed[heading] == {name for row in rows for name in row.names.split()}
    for row in FIELD_RULES:
        if isinstance(row, Unsupported) and not row.unless:
            values = ", ".join(f"`{json.dumps(value)}`" for value in row.neutral) or "none"
            said = "empty" if row.neutral == Unsupported("").neutral else values
            assert all(said in accepted[name] for name in row.names.split())
