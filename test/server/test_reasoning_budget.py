"""A budget closes the reasoning, in every API, and the answer follows."""

import anthropic
import pytest

from support.scripted import save_scripted
from support.server import Server

THOUGHTS = ["One.", " Two.", " Three.", " Four."]
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    reply = ["<think>", *THOUGHTS, "</think>", "Hello."]
    folder = save_scripted(tmp_path_factory.mktemp("model"), reply, "Done.", context=1024)
    with Server(folder, "infer.max_reqs=4") as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def ask(server):
    def ask(budget, **fields):
        thinking = {"type": "enabled", "budget_tokens": budget}
        fields |= {"model": "any", "messages": HI, "max_tokens": 32000, "thinking": thinking}
        with client.messages.stream(**fields, extra_body={"temperature": 0}) as stream:
            return stream.get_final_message().content

    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield ask


@pytest.mark.parametrize("budget", [1, 3, 4, 5, 31999, 10**6])
def test_budget_tokens(ask, budget):
    thought, answer = ask(budget)
    assert (thought.thinking, answer.text) == ("".join(THOUGHTS[:budget]), "Hello.")


def test_a_grammar_goes_on_from_the_closing_tag(ask):
    thought, answer = ask(
        2, output_config={"format": {"type": "json_schema", "schema": SCHEMA | {"type": "object"}}}
    )
    assert (thought.thinking, answer.text) == ("One. Two.", '{"a": 1}')
    tool = {"name": "f", "input_schema": SCHEMA, "strict": True}
    thought, call = ask(2, tools=[tool], tool_choice={"type": "tool", "name": "f"})
    assert (thought.thinking, call.input) == ("One. Two.", {"a": 1})


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"thinking_token_budget": 0}, 0),
        ({"thinking_token_budget": -1}, 4),
        ({"reasoning": {"max_tokens": 2}}, 2),
        ({"max_thinking_tokens": 1, "bad_words": ["</think>"]}, 1),
    ],
    ids=str,
)
def test_other_apis_and_spellings(server, fields, kept):
    fields, thought = fields | {"temperature": 0}, "".join(THOUGHTS[:kept])
    message = server.chat(HI, **fields).choices[0].message
    assert (getattr(message, "reasoning_content", ""), message.content) == (thought, "Hello.")
    response = server.openai.responses.create(model="any", input="Hi", extra_body=fields)
    assert [item.content[0].text for item in response.output] == [thought, "Hello."][not kept :]
    newline = "\n" if kept < len(THOUGHTS) else ""  # only a forced tag has one
    for prompt, opening in (("\v", "<think>"), ("<think>", "")):
        [choice] = server.complete(prompt, **fields).choices
        assert choice.text == f"{opening}{thought}{newline}</think>Hello."
