"""Stop strings in a reply that may reason and call, and stops that are kept in the text."""

import pytest

from chitu import LLM, SamplingParams
from chitu.protocol.messages import Output, TokenLogprob
from chitu.text.conversation import Function, Tool, ToolConfig, join
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS, ReplyLayout
from chitu.text.pipeline import OutputParser, OutputPipeline, StopStrings
from chitu.text.tokenizer import Detokenizer
from support.scripted import TEMPLATE, save_scripted

FORM = TOOL_FORMATS["qwen3_coder"]
LAYOUT = ReplyLayout(
    reasoning=REASONING_FORMATS["qwen3"],
    calls=FORM,
    tool_config=ToolConfig(tools=(Tool(name="rm"),)),
)
REPLY = "<think>\nSay one two.\n</think>\n\nIt is one two three.\nBye"
CALL = FORM.write([Function("rm", {"path": "old/tmp"})])


def reply(tokenizer, text, stops, *, min_tokens=0, kept=False, layout=LAYOUT):
    """The whole choice, which is the same whether its tokens come singly or at once."""
    tokens = tokenizer.encode(text, add_special_tokens=False)

    def run(steps):
        stop_strings, parser = StopStrings(stops, kept=kept), layout and OutputParser(layout)
        pipeline, events = (
            OutputPipeline(0, Detokenizer(tokenizer), stop_strings, min_tokens, parser),
            [],
        )
        for number, step in enumerate(steps, 1):
            logprobs = [TokenLogprob(-token, []) for token in step]
            finish = "length" if number == len(steps) else None
            events.append(
                pipeline.feed(Output(id=0, tokens=step, logprobs=logprobs, finish=finish))
            )
            if events[-1].finish_reason:
                break
        return join(events)

    whole = run([tokens])
    assert run([[token] for token in tokens]) == whole
    return whole


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("two", "It is one "),
        ("\n", "It is one two three."),
        ("It", ""),
        *((stop, None) for stop in ["Say", "</think>", "think", ".\n</th", ">\n\nIt", "\n\nIt"]),
    ],
)
def test_stops_apply_to_the_answer_alone(smollm, marked, stop, text):
    for tokenizer in (smollm, marked):  # tags in several tokens, and in one
        choice = reply(tokenizer, REPLY, [stop])
        assert choice.reasoning == "Say one two."
        expected = ("It is one two three.\nBye", None) if text is None else (text, stop)
        assert (choice.text, choice.stop_reason) == expected


def test_tokens_and_offsets_run_through_the_reasoning_to_the_stop(marked):
    choice = reply(marked, REPLY, ["two"])
    written = REPLY[: REPLY.index(" three")]
    assert choice.token_ids == marked.encode(written, add_special_tokens=False)
    assert len(choice.logprobs) == len(choice.offsets) == len(choice.token_ids)
    assert choice.offsets[-1] == written.rindex(" two")


def test_min_tokens_counts_the_reasoning(marked):
    count = len(reply(marked, REPLY, ["two"]).token_ids)
    assert reply(marked, REPLY, ["two"], min_tokens=count - 1).stop_reason == "two"
    assert reply(marked, REPLY, ["two"], min_tokens=count).stop_reason is None


def test_text_that_might_have_opened_reasoning_keeps_its_place_in_min_tokens(marked):
    assert reply(marked, "\nYes\nNo", ["\n"], min_tokens=1).text == "\nYes"
    assert reply(marked, "<th", ["t"]).text == "<"


def test_a_stop_applies_to_a_call_that_ends_the_reasoning(marked):
    choice = reply(marked, f"<think>It is in /tmp.\n{CALL}", ["/tmp"])
    assert (choice.reasoning, choice.finish_reason) == ("It is in /tmp.", "stop")
    assert (choice.calls[0].name, choice.calls[0].text) == ("rm", '{"path": ')


@pytest.mark.parametrize("layout", [LAYOUT, None])
@pytest.mark.parametrize(
    ("stop", "min_tokens", "text"),
    [("wo th", 0, "one two th"), ("two", 2, "one two three two"), ("two!", 0, "one two three two")],
)
def test_a_kept_stop_ends_the_text(smollm, layout, stop, min_tokens, text):
    options = {"min_tokens": min_tokens, "kept": True, "layout": layout}
    assert reply(smollm, "one two three two", [stop], **options).text == text


def test_nothing_is_held_back_for_a_kept_stop():
    stops = StopStrings(["two"], kept=True)
    assert [stops.feed(piece) for piece in ("one t", "w", "o three")] == ["one t", "w", "o"]


def test_a_kept_stop_that_is_markup_is_not_text(marked):
    choice = reply(marked, CALL + "Done.", ["</tool_call>"], kept=True)
    assert (choice.text, choice.finish_reason) == ("", "tool_calls")
    assert choice.calls[0].text == '{"path": "old/tmp"}'


def test_a_request_chooses_whether_its_stop_is_kept(tmp_path):
    said = ["<think>", "No END yet.", "</think>", "Hello", " END here", " and on."]
    folder = save_scripted(tmp_path, said, "Done.", TEMPLATE, context=256)
    with LLM(str(folder)) as llm:

        def answer(**fields):
            params = SamplingParams(temperature=0, **fields)
            return llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs[0]

        plain = answer(stop="END")
        assert (plain.reasoning_content, plain.text) == ("No END yet.", "Hello ")
        kept = {"include_stop_str_in_output": True}
        assert answer(stop="END", **kept).text == "Hello END"
        stop_token_ids = plain.token_ids[-1:]
        assert answer(stop_token_ids=stop_token_ids).text == "Hello"
        assert answer(stop_token_ids=stop_token_ids, **kept).text == "Hello END here"
        assert answer(**kept).text == "Hello END here and on."  # EOS is special, and so is skipped
