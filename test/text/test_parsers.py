"""The samples are written out by hand, so that they check the tables of formats too."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chitu.protocol.messages import Output
from chitu.text.conversation import Function, Tool, ToolConfig, join, merge
from chitu.text.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ReplyLayout,
    ToolFormat,
)
from chitu.text.pipeline import OutputParser, OutputPipeline, StopStrings
from chitu.text.tokenizer import Detokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)

PROPERTIES = {
    "s": {"type": "string"},
    "b": {"type": "boolean"},
    "o": {"type": "object"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
}
F = Tool(name="f", parameters={"properties": PROPERTIES, "$defs": {"word": {"type": "string"}}})
DSML = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="f">\n'
    '<｜DSML｜parameter name="s" string="true">5</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="b" string="false">true</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
)
LISTED = '[{"name": "f", "arguments": {"s": "5", "b": true}}, {"name": "g", "arguments": {}}]'
CALLS = [("f", {"s": "5", "b": True}), ("g", {})]
SAMPLES = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"s": "5", "b": true}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
    "granite": '<|tool_call|>[{"name": "f", "arguments": {"s": "5", "b": true}}, '
    '{"name": "g", "arguments": {}}]',
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=s>\n5\n</parameter>\n"
    "<parameter=b>\ntrue\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "glm45": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>5</arg_value>\n"
    "<arg_key>b</arg_key>\n<arg_value>true</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
    "glm47": "<tool_call>f<arg_key>s</arg_key><arg_value>5</arg_value>"
    "<arg_key>b</arg_key><arg_value>true</arg_value></tool_call><tool_call>g</tool_call>",
    "deepseekv3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
    '```json\n{"s": "5", "b": true}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function'
    "<｜tool▁sep｜>g\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv31": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"s": "5", "b": true}'
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>g<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseekv32": DSML.replace("tool_calls", "function_calls"),
    "deepseekv4": DSML,
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    '<|tool_call_argument_begin|>{"s": "5", "b": true}<|tool_call_end|><|tool_call_begin|>'
    "functions.g:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "gemma4": '<|tool_call>call:f{b:true,s:<|"|>5<|"|>}<tool_call|>'
    "<|tool_call>call:g{}<tool_call|>",
    "functiongemma": "<start_function_call>call:f{b:true,s:<escape>5<escape>}<end_function_call>"
    "<start_function_call>call:g{}<end_function_call>",
    "lfm2": '<|tool_call_start|>[f(s="5", b=True), g()]<|tool_call_end|>',
    "olmo3": '<function_calls>f(s="5", b=True)\ng()</function_calls>',
    "phi4_mini": f"<|tool_call|>{LISTED}<|/tool_call|>",
    "nemotron": f"<TOOLCALL>{LISTED}</TOOLCALL>",
    "mistral": '[TOOL_CALLS]f[ARGS]{"s": "5", "b": true}[TOOL_CALLS]g[ARGS]{}',
    "mistral_list": f"[TOOL_CALLS]{LISTED}",
    "llama3": '<|python_tag|>{"name": "f", "parameters": {"s": "5", "b": true}}; '
    '{"name": "g", "parameters": {}}',
}
# Harmony has a file of its own.
every_format = pytest.mark.parametrize("name", [n for n in TOOL_FORMATS if n != "harmony"])
TAGGED = [name for name, form in REASONING_FORMATS.items() if not form.channels]


def layout(calls=None, reasoning=None, *, parallel=True, **fields):
    tool_config = ToolConfig(tools=(F, Tool(name="g")), parallel=parallel)
    calls, reasoning = TOOL_FORMATS.get(calls), REASONING_FORMATS.get(reasoning)
    return ReplyLayout(calls=calls, reasoning=reasoning, tool_config=tool_config, **fields)


def pieces(layout, parts, *, cut=False):
    parser = OutputParser(layout)
    return merge([piece for part in parts for piece in parser.feed(part)] + parser.flush(cut=cut))


def parse(layout, text):
    """The reasoning, the text and the calls, which no split of the text may change."""
    whole = pieces(layout, [text])
    assert pieces(layout, text) == whole
    for at in range(len(text)):
        assert pieces(layout, [text[:at], text[at:]]) == whole
    reasoning, said = ("".join(p.text for p in whole if p.kind == k) for k in ("reasoning", "text"))
    calls = [piece for piece in whole if piece.kind == "call"]
    assert [call.call for call in calls] == list(range(len(calls)))
    return reasoning, said, [(call.name, json.loads(call.text)) for call in calls]


@every_format
def test_two_calls_after_reasoning_and_text(name):
    text = f"<think>\nHm.\n</think>\n\nLet me see.\n\n{SAMPLES[name]}\n"
    assert parse(layout(name, "qwen3"), text) == ("Hm.", "Let me see.", CALLS)
    assert TOOL_FORMATS[name].write([Function(*call) for call in CALLS]) == SAMPLES[name]


@every_format
def test_a_string_may_hold_closing_tags(name):
    form = TOOL_FORMATS[name]
    closers = [form.tags.close if form.tags else "}", form.call_close.split("\n")[-1], form.close]
    arguments = {"s": ' \\ "龜"\n' + " and ".join(closers) + "\n", "o": {"k": ["}", None]}}
    assert parse(layout(name), form.write([Function("f", arguments)]))[2] == [("f", arguments)]


@every_format
def test_arguments_stream_and_stay_open_when_cut(name):
    text = TOOL_FORMATS[name].write([Function("f", {"s": "a long file"})]).partition(" file")[0]
    [call] = merge(OutputParser(layout(name)).feed(text))
    assert (call.name, call.text) == ("f", '{"s": "a long')
    assert pieces(layout(name), [text], cut=True) == [call]


@every_format
def test_no_markup_becomes_text_wherever_a_second_call_is_cut(name):
    sample = SAMPLES[name]
    for end in range(sample.index("5"), len(sample)):
        assert {piece.kind for piece in pieces(layout(name), [sample[:end]], cut=True)} == {"call"}


@every_format
@pytest.mark.parametrize("rest", ["", " is the tag, and then more.", "\n<", '[{"oops": 1}] \n'])
def test_a_tag_with_no_call_after_it_is_text(name, rest):
    text = f"So, {TOOL_FORMATS[name].trigger}{rest}"
    assert parse(layout(name), text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("granite", '<|tool_call|> [\n {"arguments": {"b": true}, "name": "f"}\n]', {"b": True}),
        (
            "hermes",
            '<tool_call>{"id":1,"name":"f","arguments":"{\\"s\\": 1}"}</tool_call>',
            {"s": 1},
        ),
        ("granite", '<tool_call>[{"arguments": {"b": true}, "name": "f"}]', {"b": True}),
        ("hermes", '<tool_call>\n{"name": "f"}\n</tool_call>', {}),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"b": true}', {"b": True}),
        ("mistral_list", '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a1B2c3D4e"}]', {}),
        ("llama3", ' {"name":"f","parameters":{"b":true}}', {"b": True}),
        ("llama3", '{"type": "function", "name": "f", "parameters": {}}\n', {}),
        ("phi4_mini", '<|tool_call|>{"name": "f", "arguments": {}}<|/tool_call|>', {}),
        ("kimi_k2", "<|tool_call_begin|> f:12 <|tool_call_argument_begin|>{}<|tool_call_end|>", {}),
        (
            "gemma4",
            '<|tool_call>call:f{o:{<|"|>a:b<|"|>:[1,None],c d:"e"}, s: <|"|>\\n"<|"|>}<tool_call|>',
            {"o": {"a:b": [1, None], "c d": "e"}, "s": '\\n"'},
        ),
        ("lfm2", "<|tool_call_start|>[f(s='it's\nlate',)]<|tool_call_end|>", {"s": "it's\nlate"}),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"s": 1}\n</tool_call>', {"s": 1}),
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {}}', {}),
        ("deepseekv4", '<｜DSML｜tool_calls><｜DSML｜invoke name="f"/></｜DSML｜tool_calls>', {}),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=b>\nTrue\n<parameter=s>\n\nTrue\n\n</parameter>"
            "<parameter=maybe>None</parameter><parameter=new>\n[1]\n</function>\n</tool_call>",
            {"b": True, "s": "\nTrue\n", "maybe": None, "new": [1]},
        ),
        (
            "glm47",
            "<tool_call>f<arg_key>maybe</arg_key><arg_value>5</arg_value>"
            "<arg_key>o</arg_key><arg_value>{oops</arg_value></tool_call>",
            {"maybe": "5", "o": "{oops"},
        ),
    ],
)
def test_what_models_write_besides_their_template(name, text, arguments):
    assert parse(layout(name), text) == ("", "", [("f", arguments)])


WORDS = st.text("ab é龜😀\0\n\\'\"/,:=()[]{}<", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner),
    max_leaves=5,
)


@seeded
@given(value=VALUES, write=st.sampled_from([repr, ascii, json.dumps]))
def test_a_literal_means_what_python_or_json_wrote(value, write):
    text = f"<|tool_call_start|>[f(v={write(value)})]<|tool_call_end|>"
    [call] = pieces(layout("lfm2"), text)
    assert json.loads(call.text) == {"v": value}
    [call] = pieces(layout("gemma4"), TOOL_FORMATS["gemma4"].write([Function("f", {"v": value})]))
    assert json.loads(call.text) == {"v": value}


@pytest.mark.parametrize(
    "arguments",
    ["5", "s=word", "s=1+2", "s='print('a')'", "s='g(f'a')'", "o=[1}", "o=" + "[" * 5000],
    ids=lambda arguments: arguments[:20],
)
def test_what_is_no_literal_cannot_run(arguments):
    [call] = pieces(layout("lfm2"), [f"<|tool_call_start|>[f({arguments})]<|tool_call_end|>"])
    assert call.name == "f" and not call.text.endswith("}")


def test_a_call_with_no_trigger_streams_if_it_begins_the_reply():
    [call] = merge(OutputParser(layout("llama3")).feed('{"name": "f", "parameters": {"s": "a'))
    assert (call.name, call.text) == ("f", '{"s": "a')
    assert parse(layout("llama3"), SAMPLES["llama3"].removeprefix("<|python_tag|>"))[2] == CALLS
    for text in ('{"name": "other", "parameters": {}}', '{"name": "f", "size": 5}'):
        assert parse(layout("llama3"), text) == ("", text, [])


@pytest.mark.parametrize("name", ["gemma4", "functiongemma", "llama3"])
def test_the_tag_that_awaits_a_result_ends_the_reply(name):
    parser = OutputParser(layout(name))
    parser.feed(SAMPLES[name])
    assert not parser.complete
    assert not parser.feed(TOOL_FORMATS[name].end) and parser.complete


def test_structured_text_may_mention_the_tag():
    text = json.dumps({"example": "<tool_call>g</tool_call>"})
    assert parse(layout("glm47", structured=True), text) == ("", text, [])
    assert parse(layout("glm47", structured=True), SAMPLES["glm47"]) == ("", "", CALLS)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("is_open", "text", "expected"),
    [
        (True, "a\n\nb\n</think>\n\nc </think>\n", ("a\n\nb", "c </think>\n")),
        (True, "<think>\na</think>b", ("a", "b")),
        (True, "a </thi", ("a </thi", "")),
        (False, "\n<think>a</think>\n b", ("a", " b")),
        (False, "<think>", ("", "")),
        (False, " <th", ("", " <th")),
        (False, "a <think>b</think>", ("", "a <think>b</think>")),
    ],
)
def test_reasoning(name, is_open, text, expected):
    form = REASONING_FORMATS[name]
    text, *expected = (
        each.replace("<think>", form.open).replace("</think>", form.close)
        for each in (text, *expected)
    )
    if form.close.endswith(":"):  # words, after which a space is no part of the answer
        expected[1] = expected[1].replace(" b", "b")
    assert parse(layout(reasoning=name, reasoning_open=is_open), text) == (*expected, [])


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<response>\nHi.\n</response>\n", "Hi."),
        ("<response>Write </response> last.</response>", "Write </response> last."),
        ("<response>Hi", "Hi"),
        ("Hi.</response>", "Hi.</response>"),
    ],
)
def test_the_tags_around_an_answer_are_dropped(text, answer):
    assert parse(layout(reasoning="granite33"), f"<think>Hm.</think>{text}") == ("Hm.", answer, [])


def test_a_word_between_the_tags_does_not_end_the_reasoning():
    thought = "Calls go between <tool_call> and </tool_call>."
    shape = layout("glm47", "glm45", reasoning_open=True)
    assert parse(shape, f"{thought}</think>Hello.") == (thought, "Hello.", [])


def test_only_some_formats_end_reasoning_at_a_call():
    text = "Hm.\n" + SAMPLES["glm47"]
    assert parse(layout("glm47", "glm45", reasoning_open=True), text) == ("Hm.", "", CALLS)
    assert parse(layout("glm47", "deepseek-r1", reasoning_open=True), text) == (text, "", [])


@every_format
@settings(seeded, max_examples=100)
@given(data=st.data(), is_open=st.booleans(), cut=st.booleans(), parallel=st.booleans())
def test_any_text_gives_the_same_however_it_is_split(name, data, is_open, cut, parallel):
    form = REASONING_FORMATS[reasoning := data.draw(st.sampled_from(TAGGED))]
    before, after = form.around_answer or ("", "")
    sample = f"{form.open}\nHm\n{form.close}\n\n{before}So \\ \n{SAMPLES[name]}\n{after}"
    place = st.integers(0, len(sample))
    # A sample with spans left out and repeated reaches far more states than random text does.
    joints = [0, *data.draw(st.lists(place, max_size=4)), len(sample)]
    text = "".join(sample[a:b] for a, b in zip(joints[::2], joints[1::2], strict=False))
    cuts = sorted({0, len(text)} | data.draw(st.sets(st.integers(0, len(text)))))
    shape = layout(name, reasoning, reasoning_open=is_open, parallel=parallel)
    whole = pieces(shape, [text], cut=cut)
    assert pieces(shape, [text[a:b] for a, b in pairwise(cuts)], cut=cut) == whole
    assert pieces(shape, text, cut=cut) == whole


@every_format
@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize("parallel", [True, False])
def test_special_tokens_reach_the_parser_and_no_others(marked, name, step, parallel):
    shape = layout(name, "qwen3", parallel=parallel)
    text = f"<think>Hm.</think>So<|im_start|>.{SAMPLES[name]}<|im_end|>"
    tokens = marked.encode(text, add_special_tokens=False)
    detokenizer = Detokenizer(marked, [], marked.special_outside(shape.markup))
    pipeline, events = OutputPipeline(0, detokenizer, StopStrings([]), 0, OutputParser(shape)), []
    for at in range(0, len(tokens), step):
        finish = "stop" if at + step >= len(tokens) else None
        events.append(pipeline.feed(Output(id=0, tokens=tokens[at : at + step], finish=finish)))
        if events[-1].finish_reason:
            break
    whole = join(events)
    assert (whole.reasoning, whole.text, whole.finish_reason) == ("Hm.", "So.", "tool_calls")
    assert [(c.name, json.loads(c.text)) for c in whole.calls] == (CALLS if parallel else CALLS[:1])
    assert (whole.token_ids == tokens) == parallel
    assert pipeline.reasoning_tokens == tokens.index(marked.added["</think>"])


@every_format
def test_a_call_that_a_stop_string_cuts_does_not_pass_for_whole(marked, name):
    def ending(stop):
        shape = layout(name)
        text = shape.calls.write([Function("f", {"s": "rm old/tmp"})]) + "Done."
        detokenizer = Detokenizer(marked, [], marked.special_outside(shape.markup))
        pipeline = OutputPipeline(0, detokenizer, StopStrings([stop]), 0, OutputParser(shape))
        event = pipeline.feed(Output(id=0, tokens=marked.encode(text, add_special_tokens=False)))
        return event.finish_reason, event.calls[0].text

    assert ending("/tmp") == ("stop", '{"s": "rm old')
    form = TOOL_FORMATS[name]
    closer = form.call_close.split("\n")[-1] or form.close
    for stop in ("Done",) if closer in form.trigger else ("Done", closer):
        assert ending(stop) == ("tool_calls", '{"s": "rm old/tmp"}')


@every_format
def test_reasoning_may_mention_the_tag(name):
    thought = f"No {TOOL_FORMATS[name].trigger} is needed."
    shape = layout(name, "qwen3", reasoning_open=True)
    assert parse(shape, f"{thought}\n</think>\n\nHello.") == (thought, "Hello.", [])
    assert parse(shape, f"{thought}\n{SAMPLES[name]}") == (thought, "", CALLS)


@pytest.mark.parametrize(
    "fields",
    [
        {"open": "[CALLS][", "separator": ", ", "close": "]"},
        {"open": "calls:[", "separator": ", ", "close": "]", "trigger": "calls:["},
        {"call_open": "[CALL]", "after_name": "[ARGS]", "separator": ""},
    ],
)
def test_a_new_format_is_only_data(fields):
    calls = ToolFormat(detect_by=(), **fields)
    reasoning = ReasoningFormat(detect_by=(), open="[THINK]", close="[/THINK]")
    new = ReplyLayout(calls=calls, reasoning=reasoning, tool_config=layout().tool_config)
    text = "[THINK]Hm.[/THINK]Let me see." + calls.write([Function(*call) for call in CALLS])
    assert parse(new, text) == ("Hm.", "Let me see.", CALLS)


def test_a_format_needs_a_trigger():
    with pytest.raises(ValueError, match="trigger"):
        ToolFormat(detect_by=(), open="calls:")
