import msgspec
import pytest
from transformers import AutoTokenizer

from chitu.errors import ChituError
from chitu.text.conversation import Conversation, Function, Message, ToolCall
from chitu.text.template import ChatTemplate

CALL = ToolCall(id="c1", function=Function("find", {"z": "<b>龜</b>", "a": [1, None]}))
MESSAGES = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="What is 12 + 345?\n\n  龜", name="ann"),
    Message(role="assistant", content="", tool_calls=[CALL], reasoning_content="Hm."),
    Message(role="tool", content="357", tool_call_id="c1"),
]

TEMPLATES = {
    "block whitespace": "  {% for m in messages %}\n  {{ m.role }}\n  {% endfor %}\nend\n",
    "loop controls": "{% for m in messages %}{% if m.role == 'user' %}{% continue %}{% endif %}"
    "{% if m.role == 'tool' %}{% break %}{% endif %}{{ m.role }}{% endfor %}",
    "tojson": "{% set c = messages[2].tool_calls[0] %}{{ c | tojson }}"
    "{{ c.function | tojson(indent=2) }}{{ c | tojson(ensure_ascii=True, sort_keys=True) }}",
    "unset fields": "{% for m in messages %}{{ 'tool_calls' in m }}{{ m.name is defined }}"
    "{% endfor %}{{ tools is none }}{{ documents is none }}",
    "generation": "{% for m in messages %}{% generation %}\n{{ m.role }}\n{% endgeneration %}\n"
    "{% endfor %}",
    "variables": "{{ eos_token }}{{ mood }}{{ add_generation_prompt }}{{ strftime_now('%%') }}",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}"
    "{% set ns.n = ns.n + m.content.strip() | length %}{% endfor %}{{ ns.n }}",
}


@pytest.fixture(scope="module")
def oracle(smollm_folder):
    return AutoTokenizer.from_pretrained(smollm_folder)


@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_renders_as_transformers_does(oracle, source):
    expected = oracle.apply_chat_template(
        msgspec.to_builtins(MESSAGES),
        chat_template=source,
        tokenize=False,
        add_generation_prompt=True,
        mood="calm",
    )
    conversation = Conversation(messages=MESSAGES, template_kwargs={"mood": "calm"})
    assert ChatTemplate(source, {"eos_token": "<|im_end|>"}).render(conversation) == expected


@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[1:2]])
@pytest.mark.parametrize("opened", [True, False])
def test_smollm_gets_the_prompt_that_transformers_gives_it(oracle, smollm, messages, opened):
    expected = oracle.apply_chat_template(
        msgspec.to_builtins(messages), add_generation_prompt=opened, return_dict=False
    )
    template = ChatTemplate(oracle.chat_template, smollm.named_tokens)
    text = template.render(Conversation(messages=messages, add_generation_prompt=opened))
    assert smollm.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_failing_template_says_why(source, complaint):
    with pytest.raises(ChituError, match=complaint):
        ChatTemplate(source, {}).render(Conversation(messages=MESSAGES))


def test_keyword_arguments_do_not_replace_the_messages():
    conversation = Conversation(messages=MESSAGES, template_kwargs={"messages": []})
    assert ChatTemplate("{{ messages | length }}", {}).render(conversation) == "4"
