"""A tool loop in Harmony's channels, through each API's own SDK and the LLM class."""

import json

import anthropic
import pytest

from chitu import LLM, SamplingParams
from support.harmony import FINAL, SAY, TEMPLATE, THEN, THINK
from support.scripted import save_scripted
from support.server import PATIENCE, Server
from support.weather import QUESTION, RESULT, SCHEMA, TOOL

USER = {"role": "user", "content": QUESTION}
CHAT_TOOLS = [{"type": "function", "function": TOOL}]
ARGUMENTS = {"city": "Oslo"}
CALL = ["<|channel|>commentary to=functions.", "get_weather <|constrain|>json<|message|>"]
FIRST = [f"{THINK}Hm.", f"{THEN}{SAY}Wait", f".{THEN}", *CALL, json.dumps(ARGUMENTS), "<|call|>"]
SECOND = [f"{THINK}Good.", f"{THEN}{FINAL}It", " rains."]
# What the prompt has of the first reply, once a client has sent it back.
HISTORY = f"{THINK}Hm.{THEN}{SAY}Wait.{THEN} to=functions.get_weather"

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("channels"), FIRST, SECOND, TEMPLATE, 4096)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "infer.max_reqs=2") as server:
        yield server.ready()
        assert "Traceback" not in server.log


def chat(server, stream, messages):
    api, fields = server.openai.chat.completions, {"tools": CHAT_TOOLS, "temperature": 0}
    if not stream:
        return api.create(model="any", messages=messages, **fields)
    usage = {"include_usage": True}
    with api.stream(model="any", messages=messages, stream_options=usage, **fields) as events:
        return events.until_done().current_completion_snapshot


@pytest.fixture(scope="module")
def loop_tokens(server):
    """The length of the second prompt, which is the same through every API."""
    call = {"id": "c", "function": {"name": "get_weather", "arguments": json.dumps(ARGUMENTS)}}
    said = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    messages = [USER, said, {"role": "tool", "tool_call_id": "c", "content": RESULT}]
    counted = server.http.post("/tokenize", json={"messages": messages, "tools": CHAT_TOOLS}).json()
    prompt = server.http.post("/detokenize", json={"tokens": counted["tokens"]}).json()["prompt"]
    assert HISTORY in prompt
    return len(counted["tokens"])


@both_ways
def test_in_chat(server, loop_tokens, stream):
    [choice] = chat(server, stream, [USER]).choices
    said, [call] = choice.message, choice.message.tool_calls
    assert (said.reasoning_content, said.content) == ("Hm.", "Wait.")
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = chat(server, stream, [USER, said.model_dump(), result])
    [choice] = second.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Good.", "It rains.")
    assert (choice.finish_reason, second.usage.prompt_tokens) == ("stop", loop_tokens)


@both_ways
def test_in_responses(server, loop_tokens, stream):
    def respond(items):
        fields = {"model": "any", "tools": [{"type": "function", **TOOL}], "temperature": 0}
        if not stream:
            return server.openai.responses.create(input=items, **fields)
        with server.openai.responses.stream(input=items, **fields) as events:
            return list(events)[-1].response

    thought, said, call = output = respond([USER]).output
    assert (thought.content[0].text, said.content[0].text) == ("Hm.", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("get_weather", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = respond([USER, *(item.to_dict(warnings=False) for item in output), result])
    assert (second.output_text, second.usage.input_tokens) == ("It rains.", loop_tokens)


@both_ways
def test_in_messages(server, loop_tokens, stream):
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}
    fields = {"model": "any", "max_tokens": 50, "tools": [tool], "thinking": {"type": "adaptive"}}
    fields["extra_body"] = {"temperature": 0}

    def send(messages):
        options = {"api_key": "none", "max_retries": 0, "timeout": PATIENCE}
        with anthropic.Anthropic(base_url=server.url, **options) as client:
            if not stream:
                return client.messages.create(messages=messages, **fields)
            with client.messages.stream(messages=messages, **fields) as events:
                return events.get_final_message()

    first = send([USER])
    thought, said, call = first.content
    assert (thought.thinking, said.text, call.input) == ("Hm.", "Wait.", ARGUMENTS)
    assert first.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = send([USER, *turns])
    assert (second.content[-1].text, second.stop_reason) == ("It rains.", "end_turn")
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == loop_tokens


def test_in_the_llm_class(folder):
    with LLM(folder, max_seq_len=1024) as llm:
        [result] = llm.chat([USER], SamplingParams(temperature=0, max_tokens=50), tools=CHAT_TOOLS)
    [output] = result.outputs
    assert (output.reasoning_content, output.text) == ("Hm.", "Wait.")
    assert [(c.name, json.loads(c.arguments)) for c in output.tool_calls] == [
        ("get_weather", ARGUMENTS)
    ]
