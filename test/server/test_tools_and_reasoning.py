"""Tools, reasoning and structured output, through each API's own SDK."""

import json
import re
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import tokenizers

from chitu import LLM, SamplingParams
from support import scripted
from support.checkpoints import TEMPLATE, save_checkpoint
from support.server import PATIENCE, Server, wait_until
from support.weather import QUESTION, RESULT, SCHEMA, TOOL, fits

USER = {"role": "user", "content": QUESTION}
CHAT_TOOL = {"type": "function", "function": TOOL}
NAMED = {"type": "function", "function": {"name": TOOL["name"]}}
RESPONSES_TOOL = {"type": "function", **TOOL}
ANTHROPIC_TOOL = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}
GREEDY = {"temperature": 0}
BRIEF_THOUGHT = {"seed": 1, "logit_bias": {"257": 2}}  # </think> comes soon, but not at once

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Verdict(pydantic.BaseModel):
    answer: Literal["yes", "no"]
    sure: bool


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A random model with think tags, on a server that has each setting off its default."""
    folder = save_checkpoint(
        tmp_path_factory.mktemp("thinker"), "llama", vocab_size=264, max_position_embeddings=4096
    )
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<think>", "</think>"])
    backend.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace(
        "{{ message.content }}", "{{ message.reasoning_content }}|{{ message.content }}"
    )
    (folder / "mine.jinja").write_text(
        "{% if tools %}<tool_call>{{ tools | tojson }}{% endif %}"
        + template
        + "<think>{% if enable_thinking is false %}</think>{% endif %}"
    )
    settings = [
        f"models.chat_template={folder / 'mine.jinja'}",
        "models.tool_call_parser=qwen3_coder",
        "serve.served_model_name=thinker",
        "serve.stream_interval=4",
        "serve.tokenizer_workers=1",
        "serve.log_requests=true",
    ]
    with Server(folder, "infer.max_reqs=4", "infer.max_seq_len=4096", *settings) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def chat(server, stream, messages, extra=GREEDY, **fields):
    api, fields = server.openai.chat.completions, fields | {"extra_body": extra}
    if not stream:
        return api.create(model="any", messages=messages, **fields).choices[0]
    with api.stream(model="any", messages=messages, **fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def respond(server, stream, items, extra=GREEDY, **fields):
    api, fields = server.openai.responses, fields | {"extra_body": extra}
    if not stream:
        return api.create(model="any", input=items, **fields)
    with api.stream(model="any", input=items, **fields) as streamed:
        events = list(streamed)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    for index, item in enumerate(response.output):
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.output_index == index]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(deltas) == whole
    return response


def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=PATIENCE)


def message(server, stream, messages, extra=GREEDY, max_tokens=400, **fields):
    fields |= {"model": "any", "messages": messages, "max_tokens": max_tokens, "extra_body": extra}
    with claude(server) as client:
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()


def prompt_text(server, messages, **fields):
    tokens = server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@both_ways
@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_a_tool_loop_in_chat(smollm, stream, choice):
    first = chat(smollm, stream, [USER], tools=[CHAT_TOOL], tool_choice=choice)
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather" and fits(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    history = [USER, first.message.model_dump(), result]
    prompt = prompt_text(smollm, history, tools=[CHAT_TOOL])
    assert all(part in prompt for part in (TOOL["description"], call.function.arguments, RESULT))
    second = chat(smollm, stream, history, tools=[CHAT_TOOL], tool_choice="none", max_tokens=20)
    assert second.message.content and not second.message.tool_calls


@both_ways
def test_a_tool_loop_in_responses(smollm, stream):
    first = respond(smollm, stream, [USER], tools=[RESPONSES_TOOL], tool_choice="required")
    [call] = first.output
    assert (first.status, call.name) == ("completed", "get_weather") and fits(call.arguments)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    fields = {"tools": [RESPONSES_TOOL], "max_output_tokens": 8, "instructions": "Be brief."}
    second = respond(smollm, stream, [USER, call.model_dump(), result], **fields)
    assert second.output and second.usage.output_tokens <= 8
    assert second.usage.input_tokens > first.usage.total_tokens


@both_ways
def test_a_tool_loop_in_messages(smollm, stream):
    first = message(smollm, stream, [USER], tools=[ANTHROPIC_TOOL], tool_choice={"type": "any"})
    [call] = first.content
    assert (first.stop_reason, call.name) == ("tool_use", "get_weather") and fits(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [
        USER,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    second = message(smollm, stream, history, tools=[ANTHROPIC_TOOL], max_tokens=8)
    with claude(smollm) as client:
        count = client.messages.count_tokens(model="any", messages=history, tools=[ANTHROPIC_TOOL])
    assert second.content and second.usage.cache_read_input_tokens > 0
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == count.input_tokens


@both_ways
def test_every_api_gives_the_same_reasoning_and_call(thinker, stream):
    fields = {"tools": [CHAT_TOOL], "tool_choice": NAMED}
    expected = chat(thinker, False, [USER], BRIEF_THOUGHT, **fields).message
    thought, arguments = expected.reasoning_content, expected.tool_calls[0].function.arguments
    assert thought and fits(arguments)

    reply = chat(thinker, stream, [USER], BRIEF_THOUGHT, **fields).message
    assert (reply.reasoning_content, reply.tool_calls[0].function.arguments) == (thought, arguments)

    choice = {"type": "function", "name": TOOL["name"]}
    reply = respond(
        thinker, stream, [USER], BRIEF_THOUGHT, tools=[RESPONSES_TOOL], tool_choice=choice
    )
    assert (reply.output[0].content[0].text, reply.output[1].arguments) == (thought, arguments)
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens

    fields = {"tools": [ANTHROPIC_TOOL], "tool_choice": choice | {"type": "tool"}}
    reply = message(thinker, stream, [USER], BRIEF_THOUGHT, thinking={"type": "adaptive"}, **fields)
    assert (reply.content[0].thinking, reply.content[1].input) == (thought, json.loads(arguments))


def test_every_api_makes_the_same_prompt_of_a_history(thinker):
    arguments = {"city": "Paris", "unit": "celsius"}
    function = {"name": "get_weather", "arguments": json.dumps(arguments)}
    turn = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."}
    history = [
        {"role": "system", "content": "Be brief."},
        USER,
        turn | {"tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": RESULT},
    ]
    assert "Hm.|Wait.\n<tool_call>\n<function=get_weather>" in prompt_text(thinker, history)
    size = thinker.chat(history, max_tokens=1).usage.prompt_tokens

    items = [
        USER,
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "Hm."}],
        },
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": RESULT},
    ]
    reply = respond(thinker, False, items, instructions="Be brief.", max_output_tokens=1)
    assert reply.usage.input_tokens == size

    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "Wait.", "cache_control": {"type": "ephemeral"}},
        {"type": "tool_use", "id": "c", "name": "get_weather", "input": arguments},
    ]
    result = {
        "type": "tool_result",
        "tool_use_id": "c",
        "content": [{"type": "text", "text": RESULT}],
    }
    turns = [USER, {"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
    fields = {"system": [{"type": "text", "text": "Be brief."}], "thinking": {"type": "adaptive"}}
    with claude(thinker) as client:
        assert (
            client.messages.count_tokens(model="any", messages=turns, **fields).input_tokens == size
        )


@both_ways
def test_several_calls_have_their_own_places_and_ids(thinker, stream):
    def calls(**fields):
        wordy = {"seed": 0, "logit_bias": {"1": -100}, "reasoning_effort": "none"}
        fields |= {"tools": [CHAT_TOOL], "tool_choice": "required", "max_tokens": 450}
        return chat(thinker, stream, [USER], wordy, **fields)

    several = calls()
    first, second, *_ = several.message.tool_calls
    assert (
        first.id != second.id and fits(first.function.arguments) and fits(second.function.arguments)
    )
    assert several.finish_reason == "length"
    assert len(calls(parallel_tool_calls=False).message.tool_calls) == 1


def test_each_sdk_parses_a_schema(smollm):
    api, asked = smollm.openai, [{"role": "user", "content": "Is Paris in France?"}]
    reply = api.chat.completions.parse(model="any", messages=asked, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    reply = api.responses.parse(model="any", input=asked, text_format=Verdict)
    assert isinstance(reply.output_parsed, Verdict)
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    assert fits(message(smollm, False, asked, output_config=form).content[0].text)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-龜", "json": None}}, r"\d{3}-龜"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_choice": ["left", "right"]}, "left|right"),
        ({"guided_regex": "a{2,4}", "ignore_eos": True}, "a{2,4}"),
        ({"guided_json": '{"const": {"a": [1]}}'}, r'\{"a": \[1\]\}'),
        ({"guided_grammar": 'root ::= "x" [0-9]'}, r"x\d"),
    ],
    ids=str,
)
def test_structured_output_on_both_routes_and_after_reasoning(thinker, fields, pattern):
    for choice in thinker.complete("Hi", n=2, max_tokens=40, **fields).choices:
        assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"
    assert re.fullmatch(
        pattern, thinker.chat("Hi", **BRIEF_THOUGHT | fields).choices[0].message.content
    )


@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_effort": "none"},
    ],
    ids=str,
)
def test_each_spelling_switches_reasoning_off(thinker, switch):
    fields = BRIEF_THOUGHT | switch
    reply = thinker.chat("Hi", max_tokens=3, **fields)
    assert not hasattr(reply.choices[0].message, "reasoning_content")
    reply = respond(thinker, False, "Hi", fields, max_output_tokens=3)
    assert [item.type for item in reply.output] == ["message"]


def test_messages_takes_enable_thinking(thinker):
    reply = message(thinker, False, [USER], BRIEF_THOUGHT | {"enable_thinking": True}, 3)
    assert reply.content[0].type == "thinking"


def test_a_message_has_other_spellings_too(thinker):
    turn = {"role": "assistant", "content": "Wait."}
    assert "Hm.|Wait." in prompt_text(thinker, [USER, turn | {"reasoning": "Hm."}, USER])
    assert "|No." in prompt_text(thinker, [USER, {"role": "assistant", "refusal": "No."}, USER])
    assert prompt_text(thinker, [USER, turn | {"prefix": True}]).endswith("Wait.")


def test_json_object(thinker):
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {ord("}"): 100}}
    assert thinker.chat("Hi", reasoning_effort="none", **fields).choices[0].message.content == "{}"


def test_two_structures_are_refused(thinker):
    with pytest.raises(openai.BadRequestError, match=r"guided_regex.*response_format"):
        thinker.chat("Hi", guided_regex="a", response_format={"type": "json_object"})

    other, form = {"structured_outputs": {"regex": "a"}}, {"type": "json_schema", "schema": {}}
    for route, body in {
        "/v1/responses": {"input": "Hi", "text": {"format": form}} | other,
        "/v1/messages": {"messages": [USER], "max_tokens": 1, "output_format": form} | other,
        "/generate": {"text": "Hi", "sampling_params": {"regex": "b"} | other},
    }.items():
        reply = thinker.http.post(route, json=body)
        assert reply.status_code == 400 and "contradicts structured_outputs" in reply.text


@both_ways
def test_how_a_message_ends(smollm, stream):
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    whole = message(smollm, stream, asked)
    assert whole.stop_reason == "end_turn" and "Paris" in whole.content[0].text
    assert message(smollm, stream, asked, max_tokens=2).stop_reason == "max_tokens"
    stopped = message(smollm, stream, asked, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")

    begun = stopped.content[0].text.rstrip()
    continued = message(smollm, stream, [*asked, {"role": "assistant", "content": begun}])
    assert begun + continued.content[0].text == whole.content[0].text


@both_ways
def test_how_a_response_ends(smollm, stream):
    whole = respond(smollm, stream, "What is the capital of France?", metadata={"a": "b"})
    assert (whole.status, whole.metadata) == ("completed", {"a": "b"})
    assert "Paris" in whole.output_text
    cut = respond(smollm, stream, "What is the capital of France?", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert whole.output_text.startswith(cut.output_text)


@pytest.mark.parametrize(
    "fields",
    [
        {"conversation": "conv_1"},
        {"background": True},
        {"truncation": "auto"},
        {"tool_choice": {"type": "web_search"}, "tools": [{"type": "web_search"}]},
        {"tool_choice": {"type": "custom", "name": "get_weather"}, "tools": [RESPONSES_TOOL]},
        {"tools": [RESPONSES_TOOL, {"type": "custom", "name": "get_weather"}]},
        {"tools": [{"type": "function", "function": TOOL}]},
        {"tools": [{"type": "namespace", "tools": [RESPONSES_TOOL]}]},
        {"include": ["message.output_text.logprobs"]},
        {"input": []},
        {"input": [{"type": "item_reference"}]},
        {"input": [USER, {"type": "input_text", "text": "Hi"}]},
        {"input": [USER, {"type": "configuration_update", "tools": {"replace": []}}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]},
        {"input": [{"content": "Hi"}]},
        {"text": {"format": {"type": "json_schema", "name": "x"}}},
        {"n": 2},
        {"logprobs": True},
        {"response_format": {"type": "structural_tag"}},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_responses_names_what_it_refuses(thinker, fields):
    reply = thinker.http.post("/v1/responses", json={"input": "Hi"} | fields)
    assert reply.status_code == 400 and reply.json()["error"]["param"].startswith(
        next(iter(fields))
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 10**4300 - 1},
        {"mcp_servers": [{"name": "a"}]},
        {"logprobs": True},
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
        {"tool_choice": {"type": "tool"}},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_messages_refuses_in_its_own_shape(thinker, fields):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        message(thinker, False, [USER], fields)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["message"].startswith(*fields)


def test_the_stream_interval_groups_all_but_the_first_token(thinker):
    fields = {"max_tokens": 11, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}
    chunks = [chunk.choices[0] for chunk in thinker.complete("Hi", stream=True, seed=0, **fields)]
    [whole] = thinker.complete("Hi", seed=0, **fields).choices
    assert [len(chunk.token_ids) for chunk in chunks] == [1, 4, 4, 2]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert len(whole.logprobs.tokens) == 11


def test_a_request_is_named_and_logged_without_its_text(thinker):
    body = {"prompt": "my secret", "max_tokens": 3, "ignore_eos": True}
    reply = thinker.http.post("/v1/completions", json=body, headers={"X-Request-Id": "r7"}).json()
    assert (reply["id"], reply["model"]) == ("cmpl-r7", "thinker")
    line = wait_until(lambda: re.search("Request 'r7': .*", thinker.log))[0]
    assert re.search(r"prompt_tokens=9 .*completion_tokens=3 .*first_token=\d.*finish=length", line)
    assert "secret" not in thinker.log


@pytest.mark.slow
def test_allowed_tools_narrow_the_calls_and_not_the_prompt(tmp_path):
    folder = scripted.save_scripted(tmp_path, scripted.call("rm"), "Done.")
    tools = [{"type": "function", "function": {"name": name}} for name in ("rm", "ls")]
    choices = [
        {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
        for mode in ("auto", "required")
    ]
    with LLM(folder, max_seq_len=1024, reasoning_parser="none") as llm:
        params = SamplingParams(temperature=0, max_tokens=99)
        fields = {"tools": tools, "parallel_tool_calls": False}
        results = [llm.chat([USER], params, tool_choice=c, **fields)[0] for c in ("auto", *choices)]
    assert len({result.prompt for result in results}) == 1
    free, auto, required = ([call.name for call in r.outputs[0].tool_calls] for r in results)
    assert (free, required) == (["rm"], ["ls"]) and "rm" not in auto
