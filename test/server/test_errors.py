"""Every case runs beside a stream that must finish."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FLOATS = [
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}


@pytest.fixture(autouse=True, scope="module")
def bystander(tiny):
    done = threading.Event()

    def stream():
        while not done.is_set():
            chunks = list(tiny.complete("Hi", max_tokens=200, ignore_eos=True, stream=True))
            assert (len(chunks), chunks[-1].choices[0].finish_reason) == (200, "length")

    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream)
        yield
        done.set()
        streaming.result()
    assert tiny.health() == 200


def body(route, **fields):
    prompt = (
        {"messages": [{"role": "user", "content": "Hi"}]} if route == CHAT else {"prompt": "Hi"}
    )
    return json.dumps(prompt | {"max_tokens": 2} | fields)


def refusal(server, route, content, status=400):
    reply = server.http.post(route, content=content)
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logit_bias", {"256": 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"word": 1}),
        ("logit_bias", {"5": 1e30}),
        ("stop_token_ids", [256]),
        ("stop_token_ids", [-1]),
        ("allowed_token_ids", [256]),
        ("allowed_token_ids", [-1]),
        ("allowed_token_ids", []),
        ("bad_words", [""]),
        ("bad_words", ["x"] * 2000),
        ("bad_words", ["x" * 256] * 100),
        ("prompt_logprobs", 21),
        ("prompt_logprobs", -1),
        ("truncate_prompt_tokens", 0),
        ("truncate_prompt_tokens", -2),
        ("truncation_side", "middle"),
        ("thinking_token_budget", -2),
        ("max_thinking_tokens", "many"),
        ("suffix", "a"),
        ("seed", 2**64),
        ("top_k", 0.5),
        ("top_k", -2),
        ("top_p", 1.5),
        ("n", 10**6),
        ("n", 0),
        ("max_tokens", -1),
        ("min_tokens", 3),
        ("temperature", -1),
        ("temperature", "warm"),
        ("repetition_penalty", 0),
        ("stop", [5]),
        ("stop", ["x"] * 1000),
        ("stream", "yes"),
        ("logprobs", 1000),
        ("tools", [{"type": "custom"}]),
        ("tools", [TOOL, TOOL]),
        ("tools", [{"function": {"name": "two words"}}]),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "f"}}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "structural_tag"}),
        ("structured_outputs", {"regex": "("}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("structured_outputs", {"choice": []}),
        ("structured_outputs", {"grammar": "start: missing"}),
        ("structured_outputs", {"grammar": "root ::= ("}),
        ("structured_outputs", {"json": "{"}),
        ("structured_outputs", {"json": {"type": "dragon"}}),
        ("structured_outputs", {"json": {"$ref": "#/$defs/missing"}}),
        ("structured_outputs", {"json": {"type": "integer", "minimum": 2, "maximum": 1}}),
        ("structured_outputs", {"json": {"type": "array", "uniqueItems": True}}),
        ("structured_outputs", {"structural_tag": "x"}),
        ("structured_outputs", "json"),
        ("best_of", 2),
        ("json_schema", 5),
        ("n_predict", -2),
        ("logit_bias", [["word", 1]]),
        ("logit_bias", [[5, True]]),
        ("extra_key", ["a"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_field_is_named(tiny, route, field, value):
    error = refusal(tiny, route, body(route, **{field: value}))
    assert error["param"].startswith(field) and field in error["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"allowed_token_ids": [97], "bad_words": ["a"]}, "bad_words: They rule out every"),
        ({"allowed_token_ids": [1], "min_tokens": 1}, "min_tokens: Only stop tokens"),
        ({"allowed_token_ids": [97], "bad_words": ["aa"]}, "leave no token"),
        ({"allowed_token_ids": [1, 97], "bad_words": ["aa"], "min_tokens": 2}, "leave no token"),
        ({"allowed_token_ids": [97], "regex": "ab"}, "leave no token"),
        ({"bad_words": ["ab"], "regex": "ab"}, "leave no token"),
        (
            {
                "allowed_token_ids": list(range(256)),
                "prompt": ["a"] * 8,
                "n": 128,
                "bad_words": [f"{n:0200}" for n in range(2)],
            },
            "1,048,576",
        ),
        ({"prompt_logprobs": 20, "prompt": [5] * 16000, "n": 4}, "1,048,576 logprobs"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs: A stream"),
        ({"suffix": "a"}, "can't fill in the middle"),
        ({"suffix": "a", "prompt": [5]}, "plain text"),
        ({"suffix": "a", "echo": True}, "can't be echoed"),
        ({"suffix": "a", "truncate_prompt_tokens": 5}, "would cut off"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_fields_that_do_not_go_together(tiny, fields, words):
    assert words in refusal(tiny, COMPLETIONS, body(COMPLETIONS, **fields))["message"]


@pytest.mark.parametrize(
    "structure",
    [
        {"json": {"$ref": "#/0"} | {str(n): {"$ref": f"#/{n + 1}"} for n in range(20000)}},
        {"regex": "a?" * 30000},
    ],
    ids=["overflows the stack", "takes too long"],
)
def test_a_grammar_that_the_compiler_can_not_survive(tiny, structure):
    error = refusal(tiny, CHAT, body(CHAT, structured_outputs=structure))
    assert "can't be enforced" in error["message"]
    assert tiny.complete("Hi", guided_choice=["fine"]).choices[0].text == "fine"


@pytest.mark.parametrize(
    "prompt",
    [[256], [-1], [2**70], [[5], [256]], [], [[]], "", [5, "a"], [1.5], None, ["a"] * 2000],
)
def test_a_bad_prompt(tiny, prompt):
    assert "prompt" in refusal(tiny, COMPLETIONS, body(COMPLETIONS, prompt=prompt))["message"]


@pytest.mark.parametrize(
    "messages",
    [
        [],
        None,
        "Hi",
        [{"content": "Hi"}],
        [{"role": "narrator", "content": "Hi"}],
        [{"role": "user", "content": [IMAGE]}],
        [{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}],
        [{"role": "system", "content": "Hi", "tools": [TOOL]}],
        [{"role": "user", "content": "Hi", "prefix": True}],
        [{"role": "assistant", "reasoning": "a", "reasoning_content": "b"}],
    ],
)
def test_bad_messages(tiny, messages):
    assert "messages" in refusal(tiny, CHAT, body(CHAT, messages=messages))["message"]


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
@pytest.mark.parametrize("field", FLOATS)
def test_a_number_that_is_not_finite(tiny, field, number):
    assert refusal(tiny, COMPLETIONS, f'{{"prompt": "Hi", "{field}": {number}}}')["message"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"[]",
        b'{"prompt": "Hi"',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": "Hi", "seed": ' + b"9" * 10000 + b"}",
        b'{"prompt": ' + b"[" * 10000 + b"]" * 10000 + b"}",
        b'{"prompt": "Hi", "ignore_eos": true, "stop_with_eos": true}',
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_body_that_makes_no_sense(tiny, content):
    assert refusal(tiny, COMPLETIONS, content)["message"]


@pytest.mark.parametrize(("megabytes", "status"), [(5, 400), (17, 413)])
def test_a_huge_message(tiny, megabytes, status):
    messages = [{"role": "user", "content": "word" * (megabytes * 2**18)}]
    assert refusal(tiny, CHAT, body(CHAT, messages=messages), status)["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_gives_both_counts(tiny, stream):
    with pytest.raises(openai.BadRequestError, match=r"16384 tokens.*has 16390") as refused:
        tiny.complete([5] * 16390, max_tokens=5, stream=stream)
    assert refused.value.code == "context_length_exceeded"


def test_a_wrong_route_or_method_has_the_same_shape(tiny):
    assert refusal(tiny, "/v1/moderations", "{}", 404)["message"] == "Not Found"
    assert refusal(tiny, "/v1/models", "{}", 405)["message"] == "Method Not Allowed"
