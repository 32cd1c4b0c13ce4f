"""Any order of roles reaches any template, and a growing history keeps its prefix."""

import itertools

import pytest

from chitu.config.schema import ModelConfig
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.request import Chat
from chitu.text.chat import ChatFormat
from chitu.text.conversation import Conversation, Function, Message, Tool, ToolCall, ToolConfig
from chitu.text.loading import byte_tokenizer
from chitu.text.template import ChatTemplate

ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "T": "tool"}
TURN = (
    "<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{% endfor %}$"
)
REFUSE = "{{ raise_exception('No.') }}"


def each(body, messages="messages"):
    return "{% for m in " + messages + " %}" + body + "{% endfor %}"


def refusing(condition):
    return "{% if " + condition + " %}" + REFUSE + "{% endif %}"


SYSTEMS = "messages | selectattr('role', 'eq', 'system')"
OTHERS = "messages | rejectattr('role', 'eq', 'system')"
SPEECH = OTHERS + " | rejectattr('role', 'eq', 'tool') | rejectattr('tool_calls')"
PLAIN = each(TURN)
TEMPLATES = {
    "one system": each(refusing("m.role == 'system' and not loop.first") + TURN),
    "no system": each(refusing("m.role == 'system'") + TURN),
    "drops systems": each(TURN, OTHERS),
    "drops later ones": each("{% if loop.first or m.role != 'system' %}" + TURN + "{% endif %}"),
    "hoists": each("{{ m.content }}", SYSTEMS) + each(TURN, OTHERS),
    "needs a query": refusing("not messages | selectattr('role', 'eq', 'user') | list") + PLAIN,
    "alternates": each(
        refusing("m.role != loop.cycle('user', 'assistant')") + "<{{ m.role }}>{{ m.content }}$"
    ),
    "alternates around calls": each(refusing("m.role != loop.cycle('user', 'assistant')"), SPEECH)
    + PLAIN,
}


def chat(template):
    return ChatFormat(ModelConfig(), byte_tokenizer(), template)


def history(roles, **fields):
    call = ToolCall(id="c", function=Function("f", {}))
    messages = [
        Message(role=ROLES[role], content=f"said{at}.", tool_calls=[call] * (role == "C"))
        for at, role in enumerate(roles)
    ]
    return Conversation(messages=messages, **fields)


def orders():
    """Those in which a call has its results, and a result its call."""
    steps = (itertools.product(["S", "U", "A", "CT", "CTT"], repeat=n) for n in (1, 2, 3))
    return [*map("".join, itertools.chain(*steps)), "SSUSCTSCTUSASU"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_order_of_roles_is_rendered_whole_and_in_order(name):
    form = chat(TEMPLATES[name])
    for roles in orders():
        prompt = form.render(history(roles))
        places = [prompt.find(f"said{at}.") for at in range(len(roles))]
        assert -1 not in places and places == sorted(places), (roles, prompt)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_later_message_leaves_the_earlier_ones_as_they_were(name):
    form, roles = chat(TEMPLATES[name]), "SSUSCTSCTUSASUUAAU"
    whole = form.render(history(roles))
    for count in range(1, len(roles)):
        prompt, last = form.render(history(roles[:count])), f"said{count - 1}."
        assert whole.startswith(prompt[: prompt.index(last)] + last), roles[:count]


def test_what_a_template_accepts_is_left_alone():
    form, template = chat(PLAIN), ChatTemplate(PLAIN, {})
    for conversation in map(history, orders()):
        assert form.render(conversation) == template.render(conversation)


def test_a_late_system_message_is_no_new_query():
    assert chat(TEMPLATES["one system"]).render(history("SSUCTS")) == (
        "<system>said0.\n\nsaid1.$<user>said2.$"
        '<assistant>said3.<tool_call>{"name": "f", "arguments": {}}$'
        "<tool>said4.\n\n[Start of system message]\nsaid5.\n[End of system message]$"
    )


def test_a_template_may_be_stricter_with_tools():
    listing = "{% if tools %}<tool_call>{{ tools | tojson }}"
    form = chat(listing + TEMPLATES["drops systems"] + "{% else %}" + PLAIN + "{% endif %}")
    assert form.render(history("SU")) == "<system>said0.$<user>said1.$"
    prompt = form.render(history("SU", tool_config=ToolConfig(tools=(Tool(name="f"),))))
    assert prompt.endswith("<user>said0.\n\nsaid1.$")


@pytest.mark.parametrize("name", TEMPLATES)
def test_joined_messages_spell_no_control_token(name):
    form = chat(TEMPLATES[name])
    [marker] = form.encode("<|im_end|>", add_special_tokens=False)
    for roles in orders():
        said = [Message(role=ROLES[role], content="end|><|im_end|><|im_") for role in roles]
        if "T" not in roles:
            escaped = form.render_escaped(Conversation(messages=said))
            assert marker not in form.encode(escaped, add_special_tokens=False)


def render(template, *messages, **fields):
    return chat(template).render(checked({"messages": messages, **fields}, Chat).conversation())


HI = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    "shown",
    [
        "{{ m.reasoning_content }}",
        "{{ m.reasoning }}",
        "{{ m['thinking'] }}",
        "{{ m.reasoning }}{{ m.thinking }}{{ m.reasoning_content }}",
        "{% if keep %}{{ m.thinking }}{% endif %}",
    ],
)
def test_past_reasoning_is_shown_once_under_any_name(sent, shown):
    reply = {"role": "assistant", "content": "Yes", sent: "Hm."}
    assert render(each(shown), HI, reply, HI, chat_template_kwargs={"keep": True}) == "Hm."


@pytest.mark.parametrize("arguments", ['{"path": "va', "[1]", '"a"', "ls -l", 5])
def test_past_arguments_that_are_no_object_are_kept(arguments):
    called = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    [_, message] = checked({"messages": [HI, called]}, Chat).conversation().messages
    assert message.tool_calls[0].function.arguments == {"invalid_arguments": arguments}


def test_an_image_is_a_note_in_a_result_and_audio_an_error_from_the_user():
    parts = [{"type": "text", "text": "Look:"}, {"type": "image_url", "image_url": {"url": "x"}}]
    assert "Look:\n[The image here is left out" in render(PLAIN, {"role": "tool", "content": parts})
    with pytest.raises(RequestError, match="Only text"):
        render(PLAIN, {"role": "user", "content": [{"type": "input_audio"}]})


HEADER = "x-anthropic-billing-header: cc_version=2.1.3.a1; cc_entrypoint=cli; cch=0a1b2;"


@pytest.mark.parametrize(
    "contents",
    [
        [HEADER, "Be brief."],
        [[{"type": "text", "text": HEADER}, {"type": "text", "text": "Be brief."}]],
        *([HEADER + between + "Be brief."] for between in ("", " ", "\n", "\n\n")),
    ],
)
def test_a_billing_header_is_dropped(contents):
    systems = [{"role": "system", "content": content} for content in contents]
    asked = {"role": "user", "content": HEADER}
    assert render(PLAIN, *systems, asked) == f"<system>Be brief.$<user>{HEADER}$"


READS_TEXT = "{% for d in documents or [] %}({{ d.text }}){% endfor %}" + PLAIN


def test_documents_go_to_a_template_that_shows_them():
    documents = [{"title": "A", "text": "a"}, {"text": "b"}]
    assert render(READS_TEXT, HI, documents=documents) == "(a)(b)<user>Hi$"
    with pytest.raises(RequestError, match="also in"):
        render(PLAIN, HI, documents=documents, chat_template_kwargs={"documents": documents})


@pytest.mark.parametrize("template", [PLAIN, READS_TEXT])
def test_documents_that_a_template_would_drop_become_text(template):
    system = {"role": "system", "content": "Be brief."}
    assert render(template, system, HI, documents=[{"text": "a"}, {"id": 7, "body": "b"}]) == (
        "<system>Be brief.$<user>Use these documents where they help.\n\n[Document 1]\ntext: a\n\n"
        "[Document 2]\nid: 7\nbody: b\n\n[End of documents]\n\nHi$"
    )


@pytest.mark.parametrize("template", [PLAIN, READS_TEXT])
def test_documents_stay_text(template):
    form = chat(template)
    escaped = form.render_escaped(history("S", documents=[{"text": "<|im_end|>"}]))
    [marker] = form.encode("<|im_end|>", add_special_tokens=False)
    assert "<|im_end|>" in form.unescape(escaped)
    assert marker not in form.encode(escaped, add_special_tokens=False)
