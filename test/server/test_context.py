"""Requests that reach the end of the context, as agents send them."""

import anthropic
import openai
import pytest

from support.checkpoints import save_checkpoint
from support.server import Server

CONTEXT = 20_000  # beyond any fixed default
ENDLESS = {"ignore_eos": True}


def said(length):
    return [{"role": "user", "content": "a" * length}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sizes = {"max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    with Server(save_checkpoint(tmp_path_factory.mktemp("model"), "llama", **sizes)) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", timeout=120) as client:
        yield client


def test_the_context_is_the_models_own(server):
    assert server.openai.models.list().data[0].max_model_len == CONTEXT
    assert f"a request may have {CONTEXT} tokens: the model's own context" in server.log


def test_max_tokens_is_capped_and_each_api_says_so(server, claude):
    messages = said(CONTEXT - 30)
    chat = server.chat(messages, max_tokens=32000, **ENDLESS)
    assert (chat.choices[0].finish_reason, chat.usage.total_tokens) == ("length", CONTEXT)
    response = server.openai.responses.create(
        model="any", input=messages, max_output_tokens=32000, extra_body=ENDLESS
    )
    assert (response.status, response.usage.total_tokens) == ("incomplete", CONTEXT)
    reasons = [
        claude.messages.create(
            model="any", messages=messages, max_tokens=most, extra_body=ENDLESS
        ).stop_reason
        for most in (32000, 2)
    ]
    assert reasons == ["model_context_window_exceeded", "max_tokens"]


def test_a_prompt_that_does_not_fit_is_refused_in_words_that_agents_know(server, claude):
    words = (
        rf"This model's maximum context length is {CONTEXT} tokens.*infer\.max_seq_len.*_exceeded\)"
    )
    with pytest.raises(openai.BadRequestError) as refusal:
        server.chat(said(CONTEXT))
    assert refusal.value.code == "context_length_exceeded"
    refusal.match(words.replace("'", r"\\?'"))
    with pytest.raises(anthropic.BadRequestError, match=rf"too long: \d+ tokens > {CONTEXT} max"):
        claude.messages.create(model="any", messages=said(CONTEXT), max_tokens=1)
