"""Tool loops through templates that are as particular as the published ones of each format."""

import re

import pytest

from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.text.chat import ChatFormat
from chitu.text.conversation import Conversation, Function, Message, Tool, ToolCall, ToolConfig
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS

HI = Message(role="user", content="Hi")
CALLS = [ToolCall(id=f"call_{name}", function=Function(name, {"k": "v"})) for name in "fg"]
RESULTS = [Message(role="tool", content=name * 2, tool_call_id=f"call_{name}") for name in "gf"]
CALLED = Message(role="assistant", content="", tool_calls=CALLS)
TOOLS = ToolConfig(tools=(Tool(name="f"),))


def template(listing, call, result="{{ m.content }}", text="{{ m.content }}", last=""):
    return (
        f"{{% if tools %}}{listing}{{{{ tools[0].function.name }}}}{{% endif %}}"
        "{% for m in messages %}|{% if m.role == 'tool' %}"
        f"{result}{{% else %}}{text}{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}"
        f"{call}{{% endfor %}}{{% endif %}}{{% endfor %}}{last}"
    )


NINE = "{{ raise_exception('Nine.') if ID | length != 9 else ID }}"
MISTRAL = template(
    "[AVAILABLE_TOOLS]",
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]" + NINE.replace("ID", "c.id") + "[ARGS]{{ f.arguments.k }}"
    "{{ f.arguments.probe_key }}",
    NINE.replace("ID", "m.tool_call_id") + "={{ m.content }}",
)


def render(tokenizer, source, *messages, tools=TOOLS, **kwargs):
    asked = Conversation(messages=list(messages), tool_config=tools, template_kwargs=kwargs)
    return ChatFormat(ModelConfig(), tokenizer, source).render(asked)


def test_mistral_gets_ids_of_nine_characters_that_stay_as_the_history_grows(smollm):
    prompt = render(smollm, MISTRAL, HI, CALLED, *RESULTS)
    first, second = re.findall(r"\[CALL_ID](\w{9})\[ARGS]", prompt)
    assert first != second and prompt.endswith(f"|{first}=ff|{second}=gg")
    assert prompt.startswith("[AVAILABLE_TOOLS]f|Hi|[TOOL_CALLS]f")
    longer = render(smollm, MISTRAL, HI, CALLED, *RESULTS, CALLED, *RESULTS)
    assert longer.startswith(prompt) and longer.count(first) == 2


def test_results_without_a_known_id_answer_the_calls_in_order_and_none_is_lost(smollm):
    results = [Message(role="tool", content=text) for text in ("one", "two", "three")]
    prompt = render(smollm, MISTRAL, HI, CALLED, *results)
    first, second = re.findall(r"\[CALL_ID](\w{9})", prompt)
    assert re.search(rf"\|{first}=one\|{second}=two\|\w{{9}}=three$", prompt)


def test_kimi_gets_ids_that_count_through_the_conversation(smollm):
    call = "<|tool_calls_section_begin|>{{ c.id }}{{ f.arguments | tojson }}"
    source = template("tool_declare", call, "{{ m.tool_call_id }} {{ m.content }}")
    prompt = render(smollm, source, HI, CALLED, *RESULTS, CALLED, *RESULTS)
    ids = re.findall(r"functions\.(\w:\d)", prompt)
    assert ids == ["f:0", "g:1"] * 2 + ["f:2", "g:3"] * 2


def test_llama_gets_its_own_format_and_one_call_a_turn(smollm):
    call = (
        "{{ raise_exception('Only one.') if not loop.first }}"
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    )
    source = template('<|start_header_id|>ipython "parameters": ', call)
    assert render(smollm, source, HI, CALLED, *RESULTS).endswith(
        ': f|Hi|{"name": "f", "parameters": {"k": "v"}}|ff'
        '|{"name": "g", "parameters": {"k": "v"}}|gg'
    )


def test_a_template_that_quotes_as_python_does_still_gets_a_mapping(smollm):
    call = "<|tool_call_start|>{% for k, v in f.arguments.items() %}{{ k }}='{{ v }}'{% endfor %}"
    prompt = render(smollm, template("List of tools: ", call), HI, CALLED, *RESULTS)
    assert prompt == "List of tools: f|Hi|" + "<|tool_call_start|>k='v'" * 2 + "|ff|gg"


@pytest.mark.parametrize("system", [[], [Message(role="system", content="Be brief.")]])
def test_phi_gets_tools_inside_the_system_message(smollm, system):
    source = (
        "{% for m in messages %}|{{ m.content }}"
        "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}{% endfor %}"
    )
    written = TOOL_FORMATS["phi4_mini"].write([call.function for call in CALLS])
    prompt = render(smollm, source, *system, HI, CALLED, *RESULTS)
    assert prompt.endswith(f'.<|tool|>[{{"name": "f"}}]<|/tool|>|Hi|{written}|ff|gg')
    assert prompt.startswith("|Be brief.<") == bool(system)


def test_text_that_would_close_the_turn_after_the_results_becomes_reasoning(smollm):
    source = template(
        "declaration:",
        "<|tool_call>{{ f.arguments | tojson }}",
        text="{{ m.reasoning if m.tool_calls else m.content }}",
        last="{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}",
    )
    said = Message(role="assistant", content="Wait.", reasoning_content="Hm.", tool_calls=CALLS[:1])
    prompt = render(smollm, source, HI, said, RESULTS[1])
    assert prompt.endswith('|Hm.\n\nWait.<|tool_call>{"k": "v"}|ff')


def test_a_system_message_outlasts_a_template_that_shows_it_only_in_a_final_query(smollm):
    text = "{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}"
    source = template("[AVAILABLE_TOOLS]", "[TOOL_CALLS]{{ f | tojson }}", text=text)
    system = Message(role="system", content="Be brief.")
    assert "|Be brief.\n\nHi|" in render(smollm, source, system, HI, CALLED, *RESULTS)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            "{% for p in m.content %}"
            "{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}",
            "[THINK]Hm.[/THINK]So.",
        ),
        ("{{ m.content | tojson }}", "So."),
    ],
)
def test_reasoning_is_a_part_of_the_content_where_the_template_reads_parts(smollm, parts, expected):
    text = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    said = Message(role="assistant", content="So.", reasoning_content="Hm.")
    prompt = render(smollm, template("", "", text=text), HI, said, HI, tools=ToolConfig())
    assert prompt == f"|Hi|{expected}|Hi"


def test_an_effort_becomes_one_that_the_template_takes(smollm):
    source = (
        "{# [/THINK] #}{% set e = reasoning_effort or 'none' %}"
        "{{ e if e in ['none', 'high'] else raise_exception('No such effort.') }}"
    )

    def effort(**kwargs):
        return render(smollm, source, HI, tools=ToolConfig(), **kwargs)

    assert effort() == effort(reasoning_effort="none") == effort(enable_thinking=False) == "none"
    assert effort(reasoning_effort="low") == effort(enable_thinking=True) == "high"
    with pytest.raises(ChituError, match="No such effort"):
        effort(reasoning_effort="great")


@pytest.mark.parametrize("name", ["gemma4", "mistral", "kimi_k2", "llama3", "lfm2"])
def test_a_formats_tags_stay_text_in_a_query_a_result_and_an_argument(marked, name):
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    source = template("declaration:", '<|tool_call><|"|>{{ f.arguments | tojson }}<|"|>')
    chat = ChatFormat(
        ModelConfig(tool_call_parser=name), marked, source if name == "gemma4" else plain
    )

    def tags(text):
        call = ToolCall(id="c", function=Function("f", {"k": text}))
        messages = [Message(role=role, content=text) for role in ("user", "tool")]
        messages.insert(1, Message(role="assistant", content="", tool_calls=[call]))
        escaped = chat.render_escaped(Conversation(messages=messages, tool_config=TOOLS))
        return [t for t in chat.encode(escaped, add_special_tokens=False) if t in marked.special]

    assert tags(TOOL_FORMATS[name].markup + "[THINK]<|channel>") == tags("Hi") != []


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        (("mistral", "mistral"), "[TOOL_CALLS][", ("mistral_list", "mistral")),
        (("mistral", "nemotron_v3"), MISTRAL, ("mistral", "qwen3")),
        (("kimi_k2", "kimi_k2"), "", ("kimi_k2", "qwen3")),
        (("openai", "openai_gptoss"), "", ("harmony", "harmony")),
        (("llama3_json", "gpt-oss"), "", ("llama3", "harmony")),
    ],
)
def test_other_engines_names(smollm, names, source, expected):
    model = ModelConfig(tool_call_parser=names[0], reasoning_parser=names[1])
    chat = ChatFormat(model, smollm, source)
    assert chat.calls is TOOL_FORMATS[expected[0]]
    assert chat.reasoning is REASONING_FORMATS[expected[1]]
