import json
import shlex
import subprocess
import sys

import pytest
import tokenizers

from support.checkpoints import save_checkpoint
from support.server import PATIENCE, Server, free_port

QUESTION = "What is the capital of France?"


def prompt_of(server, messages, **fields):
    return server.chat(messages, max_tokens=1, return_token_ids=True, **fields).prompt_token_ids


def test_a_real_model_answers_whole_and_streamed(smollm):
    reply = smollm.chat(QUESTION, temperature=0)
    [choice] = reply.choices
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"

    with smollm.openai.chat.completions.stream(
        model="any",
        messages=[{"role": "user", "content": QUESTION}],
        temperature=0,
        stream_options={"include_usage": True},
    ) as stream:
        streamed = stream.get_final_completion()
    message = streamed.choices[0].message
    assert (message.role, message.content) == ("assistant", choice.message.content)
    assert streamed.usage.total_tokens == reply.usage.total_tokens


def test_logprobs_spell_the_reply(smollm):
    [choice] = smollm.chat("Hi", temperature=0, max_tokens=4, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        values = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(values) == 3 and values == sorted(values, reverse=True)
        assert entry.logprob == values[0]


def test_logprobs_alone_has_no_alternatives(tiny):
    [choice] = tiny.chat("Hi", max_tokens=2, logprobs=True, ignore_eos=True).choices
    assert [entry.top_logprobs for entry in choice.logprobs.content] == [[], []]


def test_content_parts_and_the_developer_role(tiny):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    modern = [{"role": "developer", "content": parts}, {"role": "user", "content": parts[:1]}]
    plain = [{"role": "system", "content": "a\nb"}, {"role": "user", "content": "a"}]
    assert prompt_of(tiny, modern) == prompt_of(tiny, plain)


def test_a_growing_history_keeps_its_prefix(smollm):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    history = [{"role": "user", "content": "Hi"}]
    first = prompt_of(smollm, history)
    history += [
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "2", "tool_call_id": "c"},
        {"role": "system", "content": "Late instructions."},
    ]
    assert len(first) == 31
    assert prompt_of(smollm, history)[:31] == first


def test_max_completion_tokens_wins(tiny):
    reply = tiny.chat("Hi", max_tokens=9, max_completion_tokens=3, ignore_eos=True)
    assert reply.usage.completion_tokens == 3


def test_nulls_unknown_fields_and_requests_for_nothing_are_tolerated(tiny):
    optional = """n max_completion_tokens min_tokens temperature top_k top_p min_p seed stop
        stop_token_ids logit_bias logprobs top_logprobs presence_penalty frequency_penalty
        repetition_penalty stream stream_options ignore_eos return_token_ids chat_template_kwargs
        tools tool_choice response_format structured_outputs"""
    body = {"messages": [{"role": "user", "content": "Hi", "name": None}], "max_tokens": 2}
    for extra in (
        dict.fromkeys(optional.split()),
        {"user": "ann", "store": False, "made_up": {"a": [1]}},
        {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "stop": [""]},
    ):
        assert tiny.http.post("/v1/chat/completions", json=body | extra).status_code == 200


@pytest.mark.parametrize("fields", [{"suffix": "a"}, {"add_special_tokens": True}])
def test_a_field_that_would_change_the_prompt_is_refused(tiny, fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | fields
    reply = tiny.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)


def test_a_conversation_id_names_the_reply(tiny):
    assert tiny.chat("Hi", max_tokens=1, conversation_id="talk-7").id == "talk-7"


@pytest.mark.slow
def test_a_checkpoints_own_tokenizer_and_defaults(tmp_path):
    """A tokenizer that adds a BOS, a template that does too, and a padded embedding."""
    folder = save_checkpoint(tmp_path / "model", "llama")
    words = {"<s>": 0, "</s>": 1, "<eot>": 2, "hi": 3, "think": 4}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "hi"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    backend.add_special_tokens(["<s>", "</s>", "<eot>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    template = "{{ bos_token }}{{ messages[0].content }}{% if thinking %} think{% endif %}"
    settings = {"bos_token": "<s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2], "max_new_tokens": 50}')

    with Server(folder, f"models.tokenizer_path={tmp_path}") as server:
        assert prompt_of(server.ready(), "hi") == [0, 3]
        assert prompt_of(server, "hi", chat_template_kwargs={"thinking": True}) == [0, 3, 4]
        reply = server.complete(["hi", "<s>hi", [3], [0, 0, 3]], return_token_ids=True)
        assert [c.prompt_token_ids for c in reply.choices] == [[0, 3], [0, 3], [3], [0, 0, 3]]
        fields = {"add_special_tokens": False, "return_token_ids": True, "echo": True}
        reply = server.complete(["hi", "<s>hi"], max_tokens=0, **fields)
        assert [c.prompt_token_ids for c in reply.choices] == [[3], [0, 3]]
        assert [c.text for c in reply.choices] == ["hi", "<s>hi"]

        [ended] = server.chat("hi", logit_bias={"2": 100}).choices
        assert (ended.finish_reason, ended.stop_reason) == ("stop", 2)
        [hot] = server.chat("hi", temperature=50, ignore_eos=True, return_token_ids=True).choices
        assert len(hot.token_ids) == 50 and max(hot.token_ids) < len(words)


def test_the_printed_curl_line_works(smollm):
    [line] = [line for line in smollm.log.splitlines() if line.startswith("curl ")]
    _, url, _, header, _, body = shlex.split(line)
    reply = smollm.http.post(url, content=body, headers=[header.split(": ")])
    assert reply.json()["choices"][0]["message"]["content"]


def terminal(*arguments, typed):
    command = [sys.executable, "-m", "chitu", "chat", *arguments]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=PATIENCE)


def test_the_terminal_talks_to_a_server_and_keeps_the_history(smollm):
    before = smollm.metric("prompt_tokens_total")
    done = terminal("--url", smollm.url, typed="Hi\n\nHi\n/clear\nHi\n")
    assert done.returncode == 0 and done.stdout.strip()
    assert smollm.metric("prompt_tokens_total") - before > 3 * 31


@pytest.mark.slow
def test_the_terminal_runs_a_model_itself(checkpoint):
    settings = ["models=auto", f"models.ckpt_dir={checkpoint}", "infer.max_seq_len=128"]
    done = terminal(*settings, typed="Hi\n" + "long " * 100)
    assert done.stdout.endswith("\n")
    assert done.returncode == 1 and "maximum context length is 128" in done.stderr


@pytest.mark.parametrize("arguments", [[], ["infer.seed=1"]])
def test_the_terminal_reports_a_mistake_in_one_line(arguments):
    done = terminal("--url", f"127.0.0.1:{free_port()}", *arguments, typed="Hi\n")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1


def test_prompt_logprobs_are_those_of_the_rendered_and_truncated_prompt(tiny):
    fields = {"max_tokens": 1, "prompt_logprobs": 1, "return_token_ids": True}
    whole = tiny.chat("Hi", **fields).prompt_token_ids
    reply = tiny.chat("Hi", truncate_prompt_tokens=5, n=2, **fields)
    assert reply.prompt_token_ids == whole[-5:] and len(reply.prompt_logprobs) == 5
    assert reply.prompt_logprobs == tiny.complete(whole[-5:], **fields).choices[0].prompt_logprobs


def test_a_hosted_tool_is_left_out_and_the_rest_stay(tiny):
    def prompt(*tools):
        return tiny.chat("Hi", tools=tools, max_tokens=1, return_token_ids=True).prompt_token_ids

    function = {"type": "function", "function": {"name": "ls"}}
    assert prompt({"type": "browser_search"}, function) == prompt(function) != prompt()
    assert "'browser_search' can't run here" in tiny.log
