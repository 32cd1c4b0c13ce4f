"""The Responses API's kinds of tool and item."""

import json
import re

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from chitu.frontend.errors import checked
from chitu.server.responses.request import InputHistory, ResponsesRequest
from chitu.server.responses.tools import ClientTool, CustomInputParser
from support import scripted
from support.server import Server

PATCH = '*** Begin\n+say "龜" \\n\n*** End'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(?s:.*)/'}
QUERY = {"type": "object", "properties": {"query": {"type": "string"}}}
FIND = {"type": "function", "name": "find", "parameters": QUERY, "strict": False}
CUSTOM = {"type": "custom", "name": "patch", "format": GRAMMAR}
CRM = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": [FIND, CUSTOM]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": QUERY}
TOOLS = [CUSTOM, CRM, SEARCH, {"type": "web_search"}]
USER = {"role": "user", "content": "Hi"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    calls = [
        scripted.call("patch", input=PATCH),
        scripted.call("crm__find", query="Ada"),
        scripted.call("crm__patch", input="5"),
        scripted.call("tool_search", query="mail"),
    ]
    folder = scripted.save_scripted(tmp_path_factory.mktemp("model"), calls, "Done.", context=4096)
    with Server(folder, "infer.max_reqs=2", "models.reasoning_parser=none") as server:
        yield server.ready()
        assert "Traceback" not in server.log


def respond(server, stream, items, **fields):
    """The reply, once all of it has fitted the SDK's types."""
    body = {"input": items, "stream": stream, "temperature": 0, "tools": TOOLS} | fields
    reply = server.http.post("/v1/responses", json=body)
    assert reply.status_code == 200, reply.text
    if not stream:
        return Response.model_validate(reply.json())
    events = [EVENT.validate_json(data) for data in re.findall("^data: (.*)", reply.text, re.M)]
    response = events[-1].response
    assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
    for item in response.output:
        if item.type == "custom_tool_call":
            *deltas, done = (e for e in events if getattr(e, "item_id", None) == item.id)
            assert {e.type for e in deltas} == {"response.custom_tool_call_input.delta"}
            assert done.type == "response.custom_tool_call_input.done"
            assert "".join(e.delta for e in deltas) == done.input == item.input
    return response


def read(*items, **fields):
    asked = checked({"input": [USER, *items]} | fields, ResponsesRequest)
    history = InputHistory((("input", item) for item in asked.items), asked.tools)
    return asked.conversation(history), history.catalog


@both_ways
def test_each_kind_of_tool_is_called_and_answered(server, stream):
    first = respond(server, stream, [USER])
    patch, find, inner, search = first.output
    assert (patch.type, patch.name, patch.namespace) == ("custom_tool_call", "patch", None)
    assert (find.type, find.name, find.namespace) == ("function_call", "find", "crm")
    assert (inner.type, inner.name, inner.namespace) == ("custom_tool_call", "patch", "crm")
    assert (patch.input, json.loads(find.arguments), inner.input) == (PATCH, {"query": "Ada"}, "5")
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "mail"})

    results = [
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"}
        for call in (patch, find, inner)
    ]
    results.append({"type": "tool_search_output", "call_id": search.call_id, "tools": []})
    resent = respond(server, stream, [USER, *(i.model_dump() for i in first.output), *results])
    chained = respond(server, stream, results, previous_response_id=first.id)
    assert resent.output_text == chained.output_text == "Done."
    assert resent.usage.input_tokens == chained.usage.input_tokens
    assert server.log.count("'web_search'") == 1


@both_ways
@pytest.mark.parametrize("pattern", [r'\d{3}"[$^]', r"^a{2}$|^b{3}$"])
def test_a_custom_tool_is_held_to_its_regex(server, stream, pattern):
    form = {"type": "grammar", "syntax": "regex", "definition": pattern}
    fields = {"tools": [FIND, CUSTOM | {"format": form}]}
    reply = respond(server, stream, "Hi", tool_choice={"type": "custom", "name": "patch"}, **fields)
    [call] = reply.output
    assert re.fullmatch(pattern, call.input)


def test_instructions_and_developer_items_fit_a_strict_template(server):
    developer = {"role": "developer", "content": "Be kind."}
    reply = respond(server, False, [developer, USER, developer, USER], instructions="Be brief.")
    assert reply.status == "completed"


def test_tools_have_different_names_and_are_found_again():
    def namespace(name, *members):
        return CRM | {"name": name, "tools": [FIND | {"name": member} for member in members]}

    tools = [namespace("a", "b__c"), namespace("a__b", "c"), namespace("functions", "d", "a__b__c")]
    conversation, catalog = read(tools=[*tools, FIND | {"name": "a__b__c"}])
    assert {
        tool.name: catalog.client_tool(tool.name) for tool in conversation.tool_config.tools
    } == {
        "a__b__c": ClientTool("function", "a__b__c"),
        "a__b__c_2": ClientTool("function", "b__c", "a"),
        "a__b__c_3": ClientTool("function", "c", "a__b"),
        "a__b__c_4": ClientTool("function", "a__b__c", "functions"),
        "d": ClientTool("function", "d", "functions"),
    }
    past = {"type": "function_call", "call_id": "c", "name": "c", "namespace": "a__b"}
    [call] = read(past, tools=tools)[0].messages[-1].tool_calls
    assert call.function.name == "a__b__c_2"


def test_the_model_is_told_of_grammars_and_namespaces():
    patch, find, inner, _ = read(tools=TOOLS)[0].tool_config.tools
    assert GRAMMAR["definition"] in patch.description and not patch.strict
    assert "Customers." in find.description and "Customers." not in inner.description


@pytest.mark.parametrize(
    ("references", "names"),
    [
        ([{"type": "custom", "name": "patch"}, {"type": "web_search"}], ["patch"]),
        ([{"type": "custom", "name": "patch", "namespace": "crm"}], ["crm__patch"]),
        ([{"type": "function", "name": "find"}, SEARCH], ["crm__find", "tool_search"]),
        ([{"type": "namespace", "name": "crm"}], ["crm__find", "crm__patch"]),
    ],
)
@pytest.mark.parametrize(("mode", "field"), [("auto", "allowed"), ("required", "required")])
def test_allowed_tools(references, names, mode, field):
    choice = {"type": "allowed_tools", "mode": mode, "tools": references}
    tool_config = read(tools=TOOLS, tool_choice=choice)[0].tool_config
    assert [tool.name for tool in getattr(tool_config, field)] == names and len(
        tool_config.tools
    ) == 4


def test_items_bring_tools_and_an_effort():
    conversation, _ = read(
        {"type": "additional_tools", "role": "developer", "tools": [CUSTOM, CRM]},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "find"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [CRM | {"tools": [FIND]}]},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        reasoning={"effort": "low"},
    )
    assert [t.name for t in conversation.tool_config.tools] == ["patch", "crm__find", "crm__patch"]
    assert conversation.messages[-1].content == "These tools can now be called: crm__find."
    assert conversation.template_kwargs["reasoning_effort"] == "high"


def test_a_history_from_elsewhere_is_read(server):
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"type": "compaction", "encrypted_content": "AAAA"},
        {"type": "reasoning", "summary": [], "encrypted_content": "AAAA"},
        {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "q"}},
        {"type": "mcp_list_tools", "id": "m", "server_label": "s", "tools": [{"name": "t"}]},
        {"type": "agent_message", "author": "/root", "recipient": "/a", "content": "Go."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": "function_call", "call_id": "a", "name": "find", "arguments": '{"path": "va'},
        {"type": "shell_call", "call_id": "b", "action": {"commands": ["ls"]}},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
        {"type": "shell_call_output", "call_id": "b", "output": [{"stdout": "src"}]},
        {"type": "computer_call_output", "call_id": "c", "output": image},
    ]
    _, note, sent, turn, *results = read(*items)[0].messages
    assert "left out" in note.content and sent.content.endswith("/root:\nGo.")
    cut, shell = (call.function for call in turn.tool_calls)
    assert turn.content == "No." and '{"path": "va' in cut.arguments.values()
    assert (shell.name, shell.arguments) == ("shell", {"action": {"commands": ["ls"]}})
    assert ["image" in result.content for result in results] == [True, False, True]
    assert "src" in results[1].content and "AAAA" not in str([r.content for r in results])
    assert respond(server, False, [USER, *items]).output_text == "Done."


def custom_input(*parts):
    reader = CustomInputParser()
    return "".join(map(reader.feed, parts)) + reader.finish()


@given(st.text(st.sampled_from('a"\\\nu/龜😀\0'), max_size=8), st.booleans())
@settings(max_examples=50, deadline=None)
def test_a_custom_input_is_the_same_at_every_split(text, escaped):
    arguments = json.dumps({"input": text, "other": "x"}, ensure_ascii=escaped)
    assert custom_input(*arguments) == text
    for cut in range(len(arguments)):
        assert custom_input(arguments[:cut], arguments[cut:]) == text
        assert text.startswith(custom_input(arguments[:cut]))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("{}", ""),
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("plain text", "plain text"),
        (r'{"input": "\d\ud83d!\ud83d\n"}', "\\d\ufffd!\ufffd\n"),
    ],
)
def test_a_custom_input_that_is_written_wrongly(arguments, text):
    assert custom_input(arguments) == custom_input(*arguments) == text
