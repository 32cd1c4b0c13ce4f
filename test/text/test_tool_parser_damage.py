"""Calls whose markup is slightly wrong."""

import json
import random
import re

import pytest

from chitu.text.conversation import Function, Tool, ToolConfig, merge
from chitu.text.formats import TOOL_FORMATS, ReplyLayout
from chitu.text.pipeline import OutputParser

PROPERTIES = {"path": {"type": "string"}, "depth": {"type": "integer"}, "glob": {"type": "string"}}
LS = Tool(name="ls", parameters={"properties": PROPERTIES, "required": list(PROPERTIES)})
LAX = Tool(name="ls", parameters={"properties": PROPERTIES})
CAT, PWD = (
    Tool(name="cat", parameters={"properties": {"file": {"type": "string"}}}),
    Tool(name="pwd"),
)
DAMAGED = Function("ls", {"path": "src", "depth": 2, "glob": "*.py"})
NEIGHBOURS = [Function("cat", {"file": "a.txt"}), Function("pwd", {})]
TAG = re.compile(r"<[^<>]+>|```(?:json)?|[][]")
BEGUN = "<tool_call>\n<function=ls>\n<parameter=path>\nsrc\n"

# Two differ from others only in how their tags are spelled, and Harmony has a file of its own.
NAMES = [name for name in TOOL_FORMATS if name not in ("functiongemma", "nemotron", "harmony")]
every_format = pytest.mark.parametrize("name", NAMES)
tagged_formats = pytest.mark.parametrize("name", [n for n, f in TOOL_FORMATS.items() if f.tags])


def parser(name, ls=LS, **fields):
    return OutputParser(
        ReplyLayout(
            calls=TOOL_FORMATS[name], tool_config=ToolConfig(tools=(ls, CAT, PWD), **fields)
        )
    )


def parse(name, text, *, splits=(), cut=False, **options):
    """The text and the calls, with None for arguments that are not JSON."""

    def pieces(parts):
        reading = parser(name, **options)
        return merge([p for part in parts for p in reading.feed(part)] + reading.flush(cut=cut))

    whole = pieces([text])
    assert pieces(text) == whole, text  # split everywhere at once
    for at in splits:
        assert pieces([text[:at], text[at:]]) == whole, (text, at)
    calls = [Function(p.name, arguments(p.text)) for p in whole if p.kind == "call"]
    return "".join(p.text for p in whole if p.kind == "text"), calls


def arguments(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def damages(tag, rng):
    yield from ("", tag + tag, f"{tag}\n{tag}")
    if len(tag) > 5:
        word = len(re.match(r'[^="]*', tag)[0])  # a wrong name or key is no fault of markup
        for at in {0, 1, word - 1, rng.randrange(word), rng.randrange(word)}:
            yield tag[:at] + tag[at + 1 :]
        at = rng.randrange(1, word - 2)
        yield tag[:at] + "x" + tag[at:]
        yield tag[:at] + "x" + tag[at + 1 :]
        yield tag[:at] + tag[at + 1] + tag[at] + tag[at + 2 :]


@every_format
@pytest.mark.parametrize("neighbour", NEIGHBOURS, ids=lambda call: call.name)
@pytest.mark.parametrize("comes_first", [True, False])
def test_a_damaged_call_is_right_or_cannot_run_and_spares_its_neighbour(
    name, neighbour, comes_first
):
    form, rng = TOOL_FORMATS[name], random.Random(0)
    sound = form.write([DAMAGED, neighbour] if comes_first else [neighbour, DAMAGED])
    own = form.write([neighbour]).removeprefix(form.open).removesuffix(form.close)
    own = own.replace(":0", ":1") if comes_first else own  # where calls are numbered
    spared = range(sound.index(own), sound.index(own) + len(own))
    for tag in TAG.finditer(sound):
        # With no tags of its own, a call in a list can't be told from JSON if the list is broken.
        if tag.start() in spared or (name == "granite" and tag[0] == "["):
            continue
        if name == "olmo3" and not tag.start():  # what is left of it runs into the first name
            continue
        for damage in damages(tag[0], rng):
            before, after = sound[: tag.start()], sound[tag.end() :]
            if not damage and before.endswith("\n"):  # or a blank line would be the value's
                after = after.removeprefix("\n")
            text = before + damage + after
            _, calls = parse(name, text, splits=[len(before) + len(damage) // 2])
            assert calls.count(neighbour) == 1, text
            calls.remove(neighbour)
            assert calls in ([], [DAMAGED], [Function("ls", None)]), text


@pytest.mark.parametrize(
    "ending",
    [
        "</parameter>\n</function>\n</function>\n</tool_call>",
        "</parameter>\n</tool_call>",
        "</parameter>\n</function>",
        "</parameter>\n</parameter>\n</function>\n</tool_call>",
        "</parameter>\n</function>\n</tool_call>\n</tool_call>",
        "</parameter>\n</functon>\n</tool_call>",
        "</parameter>\n</function>\n</toolcall>",
        "</param>\n</function>\n</tool_call>",
        "</tool_call>",
    ],
)
@pytest.mark.parametrize("after", ["", "\nDone."])
def test_a_wrong_ending_reaches_neither_arguments_nor_text(ending, after):
    text = BEGUN + ending + after
    found = parse("qwen3_coder", text, splits=range(len(text)))
    assert found == (after, [Function("ls", {"path": "src"})])


@tagged_formats
def test_a_misspelt_tag_does_not_join_an_optional_argument_to_the_one_before(name):
    form = TOOL_FORMATS[name]
    wrong = form.tags.open.replace("a", "", 1)
    text = form.write([DAMAGED]).replace(form.tags.open + "glob", wrong + "glob")
    assert parse(name, text, ls=LAX) == ("", [Function("ls", None)])


# Between Python's calls there is no tag that would show where the next begins.
@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("lfm2", "olmo3")])
@pytest.mark.parametrize("neighbour", NEIGHBOURS, ids=lambda call: call.name)
def test_a_call_that_breaks_off_in_a_value_spares_the_next(name, neighbour):
    form = TOOL_FORMATS[name]
    following = form.write([neighbour]).removeprefix(form.open)
    text = form.write([DAMAGED]).partition("rc")[0] + form.separator + following
    assert parse(name, text)[1] == [Function("ls", None), neighbour]


@pytest.mark.parametrize(
    "name", ["hermes", "granite", "deepseekv3", "deepseekv31", "mistral", "llama3"]
)
@pytest.mark.parametrize("wrong", ['"*.py"', '"*.py}', '"*.py"}}', '*.py"}', '"*.py"]'])
def test_broken_json_spares_the_next_call(name, wrong):
    text = TOOL_FORMATS[name].write([DAMAGED, NEIGHBOURS[0]]).replace('"*.py"}', wrong)
    first, second = parse(name, text)[1]
    assert first in (DAMAGED, Function("ls", None)) and second == NEIGHBOURS[0]


@pytest.mark.parametrize("rest", ['"argumnts": {"path": "src"}', '"path": "src"', '"arguments": 5'])
def test_arguments_that_cannot_be_read_do_not_pass_for_none(rest):
    text = f'<tool_call>\n{{"name": "ls", {rest}}}\n</tool_call>'
    assert parse("hermes", text) == ("", [Function("ls", None)])


@every_format
@pytest.mark.parametrize(
    "value",
    [
        "<function>\n<parameter>\n1\n</parameter>\n</function>\nmore",
        "<parameters>\n<parameter>\n1\n</parameter>\n</parameters>",
        "<parameter>\n1\n</parameter>",
        "a </parameter>",
        "</arg_value>",
        "</tool_call> ends what <tool_call> begins, and <arg_key> is in it",
        "<tool_call>pwd</tool_call><tool_call>pwd</tool_call>",
        "a\n</parameter>\n</tool_call>\nb</arg_value>c</｜DSML｜parameter>d\n",
        '<｜tool▁call▁end｜><｜tool▁call▁begin｜>pwd<｜tool▁sep｜>{} {"name": "pwd"} {',
        "<p>\n<",
    ],
)
def test_a_sound_value_may_look_like_damage(name, value):
    calls = [Function("ls", {"path": value}), *NEIGHBOURS]
    text = TOOL_FORMATS[name].write(calls)
    assert parse(name, text, ls=LAX) == ("", calls)
    begun = TOOL_FORMATS[name].write([Function("ls", {"path": value + " and so on"})])
    assert parse(name, begun.partition(" so on")[0], cut=True) == ("", [Function("ls", None)])


@every_format
@pytest.mark.parametrize("call", [DAMAGED, NEIGHBOURS[1]], ids=lambda call: call.name)
@pytest.mark.parametrize("before", ["", "Let me see.", "Let me see.\n\n"])
def test_a_call_that_lacks_its_opener_is_a_call(name, call, before):
    form = TOOL_FORMATS[name]
    text = before + form.write([call]).removeprefix(form.trigger).lstrip()
    assert parse(name, text, splits=range(len(text))) == (before.strip(), [call])


@every_format
@pytest.mark.parametrize(
    ("called", "options"),
    [
        ("tools", {}),
        ("ls", {"ls": Tool(name="ls", strict=True)}),
        ("ls", {"allowed": (CAT,)}),
    ],
)
def test_with_no_opener_a_tool_must_be_on_offer_and_need_no_grammar(name, called, options):
    form = TOOL_FORMATS[name]
    text = form.write([Function(called, DAMAGED.arguments)]).removeprefix(form.trigger)
    text = f"So {text}" if form.unmarked else text  # at the start, a grammar needs no opener either
    assert parse(name, text, **options) == (text, [])


@every_format
@pytest.mark.parametrize(
    "text",
    [
        "Run ls, or cat [the file](a.txt): if a < b { pwd }. `<function=ls>` is a tag.",
        '{"name": "Ada Lovelace, Countess", "born": 1815, "wrote": ["notes on the engine"]}',
        '[{"title": "ls", "arguments": "lists the files of a folder"}]',
    ],
)
def test_ordinary_text_keeps_streaming(name, text):
    reading, shown = parser(name), ""
    for count, character in enumerate(text, 1):
        shown += "".join(piece.text for piece in reading.feed(character))
        assert count - len(shown) <= 15
    assert parse(name, text) == (text, [])


@every_format
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "ls", "arguments": {}}',
        '[{"name": "ls", "size": 5}]',
        '```json\n[{"name": "ls", "arguments": {}}]\n```',
    ],
)
def test_json_that_names_a_tool_is_still_an_answer(name, text):
    text = f"So {text}" if TOOL_FORMATS[name].unmarked else text
    assert parse(name, text) == (text, [])


END = "</function>\n</tool_call>"
GLM_BEGUN = "<tool_call>ls<arg_key>path</arg_key><arg_value>src"
SRC, UNCLOSED = Function("ls", {"path": "src"}), Function("ls", None)


def parse_lax(name, text):
    return parse(name, text, splits=range(len(text)), ls=LAX)


@pytest.mark.parametrize(
    "name",
    [n for n in NAMES if TOOL_FORMATS[n].after_name is not None and n not in ("mistral", "olmo3")],
)
def test_with_no_opener_the_closer_or_the_end_must_follow(name):
    form = TOOL_FORMATS[name]
    closer = TAG.findall(form.call_close + form.close)[-1]
    call = form.write([SRC]).removeprefix(form.trigger).removesuffix(closer).strip()
    for text in (f"I could write {call} but will not.", f"```\n{call}\n```"):
        assert parse_lax(name, text) == (text, [])
        assert parse_lax(name, f"{text}\n{form.write([SRC])}") == (text, [SRC])
    broken = call.partition("rc")[0] + " and so on."
    assert parse_lax(name, broken) == (broken, [])
    assert parse(name, call, cut=True) == (call, [])
    assert parse_lax(name, f"So\n{call}\n") == ("So", [SRC])
    assert parse_lax(name, f"{call}{closer}Done.") == ("Done.", [SRC])


@pytest.mark.parametrize(
    ("name", "text"), [("olmo3", 'Call ls(path="src")'), ("mistral", "ls[ARGS]{} is a call.")]
)
def test_prose_may_show_a_call_that_has_no_tags_around_it(name, text):
    assert parse_lax(name, text) == (text, [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_coder", f'{BEGUN}</parameter>\n<parameter name="depth">\n2\n</parameter>\n{END}'),
        ("qwen3_coder", f"{BEGUN}</parameter>\n<depth>\n2\n</parameter>\n{END}"),
        ("qwen3_coder", f"{BEGUN}</path>\n{END}"),
        ("qwen3_coder", f"{BEGUN}</path>\n<parameter=depth>\n2\n</parameter>\n{END}"),
        ("qwen3_coder", f"{BEGUN}</parameter=path>\n{END}"),
        ("qwen3_coder", f"{BEGUN}</arg_value>\n{END}"),
        ("glm47", f"{GLM_BEGUN}</arg_key></tool_call>"),
        ("glm47", f"{GLM_BEGUN}</arg_value><key>depth</key><arg_value>2</arg_value></tool_call>"),
    ],
)
def test_a_foreign_tag_does_not_land_in_a_value(name, text):
    assert parse_lax(name, text) == ("", [UNCLOSED])


@pytest.mark.parametrize("after", ["\nDone, I closed </parameter> too.", "\nI wrote </parameter>"])
def test_text_after_a_call_may_mention_the_closing_tag(after):
    assert parse_lax("qwen3_coder", f"{BEGUN}</parameter>\n</tool_call>{after}") == (after, [SRC])


@tagged_formats
@pytest.mark.parametrize(
    "value",
    [
        '<parameter name="a">\n1\n</parameter>\n<parameter name="depth">\n2\n</parameter>',
        "<path>src</path>\n<depth>2</depth>",
        "text\n</div>",
    ],
)
def test_xml_that_names_arguments_is_still_a_value(name, value):
    call = Function("ls", {"path": value})
    assert parse_lax(name, TOOL_FORMATS[name].write([call])) == ("", [call])


CAT_QWEN = f"<function=cat>\n<parameter=file>\na.txt\n</parameter>\n{END}"
CAT_GLM = "cat<arg_key>file</arg_key><arg_value>a.txt</arg_value></tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("qwen3_coder", f"{BEGUN}</parameter>\n</tool_call>\n{CAT_QWEN}", [SRC, NEIGHBOURS[0]]),
        ("qwen3_coder", f"{BEGUN}</parameter>\n</function>\n{CAT_QWEN}", [SRC, NEIGHBOURS[0]]),
        ("qwen3_coder", f"{BEGUN}{CAT_QWEN}", [UNCLOSED, NEIGHBOURS[0]]),
        ("glm47", f"{GLM_BEGUN}</arg_value>{CAT_GLM}", [SRC, NEIGHBOURS[0]]),
        ("glm47", f"{GLM_BEGUN}</arg_value>pwd</tool_call>", [SRC, NEIGHBOURS[1]]),
        ("glm47", f"{GLM_BEGUN}</arg_value> and {CAT_GLM}", [UNCLOSED, NEIGHBOURS[0]]),
        ("glm47", f"{GLM_BEGUN}</arg_value>con{CAT_GLM}", [UNCLOSED]),
    ],
)
def test_a_damaged_call_spares_a_next_that_lacks_its_opener(name, text, calls):
    assert parse_lax(name, text) == ("", calls)
