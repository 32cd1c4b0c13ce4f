"""The routes that deal in token ids: /generate, /tokenize and /detokenize."""

import json
import shutil

import openai
import pytest

from support.server import Server

GREEDY = {"temperature": 0, "max_new_tokens": 6, "ignore_eos": True}


def post(server, route, status=200, **fields):
    reply = server.http.post(route, json=fields)
    assert reply.status_code == status, reply.text
    return reply.json()


def test_generate_agrees_with_completions(tiny):
    fields = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    [expected] = tiny.complete("Hi", **fields).choices
    reply = post(tiny, "/generate", text="Hi", sampling_params=GREEDY, rid="mine")
    assert (reply["text"], reply["output_ids"]) == (expected.text, expected.token_ids)
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 6},
        "prompt_tokens": 2,
        "completion_tokens": 6,
        "cached_tokens": 0,
    }
    by_ids = post(tiny, "/generate", input_ids=list(b"Hi"), sampling_params=GREEDY)
    assert by_ids["text"] == expected.text


def test_a_stream_repeats_all_so_far(tiny):
    body = {"text": "Hi", "sampling_params": GREEDY, "rid": "mine", "return_logprob": True}
    *frames, done, _ = tiny.http.post("/generate", json=body | {"stream": True}).text.split("\n\n")
    chunks = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    assert [len(chunk["output_ids"]) for chunk in chunks] == [1, 2, 3, 4, 5, 6]
    assert (chunks[-1], done) == (post(tiny, "/generate", **body), "data: [DONE]")


def test_a_batch_with_params_for_each_prompt(tiny):
    params = [{"regex": "ab{2}"}, {"json_schema": '{"const": 5}'}, {"regex": "a b", "stop": " "}]
    replies = post(tiny, "/generate", text=["x", "y", "z"], sampling_params=params)
    assert [reply["text"] for reply in replies] == ["abb", "5", "a"]
    assert replies[2]["meta_info"]["finish_reason"] == {"type": "stop", "matched": " "}


def test_generate_scores_a_prompt_from_where_it_is_asked_to(tiny):
    def scored(start):
        fields = {"return_logprob": True, "top_logprobs_num": 2, "return_text_in_logprobs": True}
        reply = post(
            tiny, "/generate", text="abc", sampling_params=GREEDY, logprob_start_len=start, **fields
        )
        return reply["meta_info"]

    meta = scored(0)
    first, *others = meta["input_token_logprobs"]
    assert first == [None, 97, "a"] and [text for _, _, text in others] == ["b", "c"]
    assert [best for best, _ in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert scored(2)["input_token_logprobs"] == others[1:]
    assert scored(-1)["input_token_logprobs"] == []


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/generate", {}),
        ("/generate", {"text": "a", "input_ids": [5]}),
        ("/generate", {"text": []}),
        ("/generate", {"input_ids": [5, [5]]}),
        ("/generate", {"text": "a", "sampling_params": [{}, {}]}),
        ("/generate", {"text": "a", "sampling_params": {"regex": "a", "ebnf": "b"}}),
        ("/generate", {"text": "a", "sampling_params": {"stop_regex": "a"}}),
        ("/generate", {"text": "a", "image_data": "x"}),
        ("/tokenize", {}),
        ("/tokenize", {"messages": []}),
        ("/detokenize", {"tokens": [256]}),
        ("/detokenize", {"tokens": [-1]}),
    ],
    ids=str,
)
def test_a_bad_request(tiny, route, fields):
    assert post(tiny, route, 400, **fields)["error"]["message"]


def test_tokenize_and_detokenize(smollm):
    reply = post(smollm, "/tokenize", prompt="a龜<|im_end|>", return_token_strs=True)
    assert (reply["count"], reply["max_model_len"]) == (5, 1024)
    assert reply["token_strs"][::4] == ["a", "<|im_end|>"]
    assert post(smollm, "/detokenize", tokens=reply["tokens"]) == {"prompt": "a龜<|im_end|>"}
    assert post(smollm, "/tokenize", messages=[{"role": "user", "content": "Hi"}])["count"] == 31
    assert post(smollm, "/tokenize", prompt=" word" * 2000)["count"] == 2000


@pytest.mark.slow
def test_a_server_with_no_tokenizer_deals_in_ids(tiny, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "m", ignore=shutil.ignore_patterns("token*"))
    expected = post(tiny, "/generate", input_ids=[5, 6], sampling_params=GREEDY)["output_ids"]
    with Server(folder, "models.tokenizer_mode=none", "infer.max_seq_len=64") as server:
        reply = post(server.ready(), "/generate", input_ids=[5, 6], sampling_params=GREEDY)
        assert (reply["text"], reply["output_ids"]) == ("", expected)
        [choice] = server.complete([5, 6], temperature=0, max_tokens=1, logprobs=0).choices
        assert (choice.token_ids, choice.logprobs.tokens) == (
            expected[:1],
            [f"token_id:{expected[0]}"],
        )

        for refused in (
            lambda: server.chat("Hi"),
            lambda: server.complete("Hi"),
            lambda: server.complete([5], stop="a"),
            lambda: server.complete([5], guided_regex="a"),
        ):
            with pytest.raises(openai.BadRequestError, match="tokenizer"):
                refused()
        assert "tokenizer_mode" in post(server, "/detokenize", 400, tokens=[5])["error"]["message"]
