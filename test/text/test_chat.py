import pytest

from chitu.config.schema import ModelConfig
from chitu.text.chat import ChatFormat
from chitu.text.conversation import Conversation, Function, Message, Tool, ToolCall, ToolConfig
from chitu.text.formats import REASONING_FORMATS, TOOL_FORMATS

HI = Message(role="user", content="Hi")
CALL = ToolCall(id="c", function=Function("find", {"city": "龜"}))
LOOP = Conversation(
    messages=[
        Message(role="system", content="Be brief."),
        HI,
        Message(role="assistant", content="", tool_calls=[CALL, CALL]),
        Message(role="tool", content="one", tool_call_id="c"),
        Message(role="tool", content="two", tool_call_id="c"),
    ],
    tool_config=ToolConfig(tools=(Tool(name="find", description="Finds a city."),)),
)
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
PLAIN = TURNS.replace("CALLS", "")
LISTING = "{% if tools %}Use <tool_call>: {{ tools | tojson }}{% endif %}"


def chat(tokenizer, template, **settings):
    return ChatFormat(ModelConfig(**settings), tokenizer, template)


def with_calls(arguments):
    call = "<tool_call>{{ c.function.name }} " + arguments
    return TURNS.replace("CALLS", "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_template_that_drops_tools_gets_them_as_text(smollm, name):
    prompt = chat(smollm, PLAIN, tool_call_parser=name).render(LOOP)
    system, history = prompt.split("[user]Hi")
    form = TOOL_FORMATS[name]
    assert system.startswith("[system]Be brief.\n\n") and form.trigger in system
    assert '{"name": "find", "description": "Finds a city."}' in system
    assert history == (
        f"[assistant]{form.write([CALL.function] * 2)}"
        "[user]<tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        "{{ c.function.arguments | tojson }}",
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
        '{% for k, v in c.function.arguments.items() %}{"{{ k }}": "{{ v }}"}{% endfor %}',
    ],
)
def test_a_template_that_knows_tools_gets_arguments_as_it_wants_them(smollm, arguments):
    call = '<tool_call>find {"city": "龜"}'
    assert chat(smollm, LISTING + with_calls(arguments)).render(LOOP) == (
        'Use <tool_call>: [{"type": "function", "function": '
        '{"name": "find", "description": "Finds a city."}}]'
        f"[system]Be brief.[user]Hi[assistant]{call}{call}[tool]one[tool]two"
    )


def test_a_template_may_list_tools_and_drop_calls(smollm):
    prompt = chat(smollm, LISTING + PLAIN).render(LOOP)
    assert prompt.count("Finds a city.") == 1 and prompt.count('{"city": "龜"}') == 2
    assert prompt.endswith("[tool]one[tool]two")


def test_a_format_that_nothing_parses_is_replaced_unless_parsing_is_off(smollm):
    template = "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}" + PLAIN
    assert "[TOOLS]" not in chat(smollm, template).render(LOOP)
    assert "[TOOLS]" in chat(smollm, template, tool_call_parser="none").render(LOOP)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_template_that_writes_a_format_gives_it_away(smollm, name):
    template = "<|start_of_role|>" + TOOL_FORMATS[name].write([CALL.function])
    # These share their tags with others, or their templates don't write them.
    template += {
        "llama3": "<|start_header_id|>ipython",
        "olmo3": "<functions>",
    }.get(name, "")
    template = "<|tool|><|/tool|>" if name == "phi4_mini" else template
    assert chat(smollm, template).calls is TOOL_FORMATS[name]


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{{ text.split('</think>')[-1] }}<｜Assistant｜>", "deepseek-r1"),
        ("<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}", "deepseek-v3"),
        ("｜DSML｜</think>", "deepseek-v4"),
        ("<arg_key></think>", "glm45"),
        ("</think>", "qwen3"),
        ("<think></think><response></response>", "granite33"),
        ("'Here is my thought process:'", "granite"),
        ("<functions></functions><think>", "olmo3"),
        ("[THINK][/THINK]", "mistral"),
        ("<|channel>thought<channel|>", "gemma4"),
        ("<|channel|>final<|message|>", "harmony"),
        (PLAIN, None),
    ],
)
def test_the_reasoning_format_comes_from_the_template(smollm, template, name):
    assert chat(smollm, template).reasoning is REASONING_FORMATS.get(name)


def test_the_vocabulary_speaks_when_the_template_does_not(smollm, marked):
    assert chat(marked, PLAIN).calls is TOOL_FORMATS["deepseekv4"]
    assert chat(smollm, PLAIN).calls is TOOL_FORMATS["hermes"]
    assert chat(marked, PLAIN, reasoning_parser="none").reasoning is None


@pytest.mark.parametrize(
    ("name", "ending", "state"),
    [
        ("qwen3", "assistant\n<think>\n", "open"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", "absent"),
        ("qwen3", "<think> is what I typed. assistant\n", "optional"),
        ("deepseek-r1", "<｜Assistant｜>", "open"),
        ("deepseek-v3", "<｜Assistant｜></think>", "absent"),
    ],
)
def test_the_prompts_ending_decides_how_a_reply_starts(smollm, name, ending, state):
    layout = chat(smollm, PLAIN, reasoning_parser=name).layout(LOOP, ending, structured=False)
    assert bool(layout.reasoning) == (state != "absent")
    assert not layout.reasoning or layout.reasoning_open == (state == "open")


@pytest.mark.parametrize(
    ("begun", "is_open"),
    [("Well, ", False), ("<think>Well, ", True), ("[", False), ("end", False), ("", False)],
)
def test_a_final_message_is_continued(smollm, begun, is_open):
    form = chat(smollm, TURNS.replace("CALLS", "[end]"), reasoning_parser="deepseek-r1")
    messages = [HI, Message(role="assistant", content=begun)]
    conversation = Conversation(messages=messages, continue_final_message=True)
    prompt = form.render(conversation)
    assert prompt == f"[user]Hi[end][assistant]{begun}"
    assert form.layout(conversation, prompt, structured=False).reasoning_open == is_open
