"""What agents send in Anthropic's form, under a strict template."""

import pytest

from support.scripted import call, save_scripted
from support.server import Server

HI = {"role": "user", "content": "Hi"}
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
LS = {"name": "ls", "description": "Lists files.", "input_schema": {"type": "object"}}
WEB = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "data": ""}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_scripted(tmp_path_factory.mktemp("model"), call("ls"), call("ls", path="."))
    with Server(folder) as started:
        yield started.ready()
        assert "Traceback" not in started.log


def post(server, *messages, **fields):
    return server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 8} | fields)


def reply(server, *messages, **fields):
    response = post(server, *messages, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def size(message):
    return message["usage"]["input_tokens"] + message["usage"]["cache_read_input_tokens"]


def reused(later, earlier):
    return later["usage"]["cache_read_input_tokens"] / size(earlier)


def exchange(content, *beside, arguments=None):
    use = {"type": "tool_use", "id": "c", "name": "search", "input": arguments or {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": content}
    return [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result, *beside]}]


def test_a_changing_billing_header_keeps_the_cache(server):
    def ask(nonce):
        texts = [f"x-anthropic-billing-header: cch={nonce};", "Be brief. " * 60]
        return reply(server, HI, system=[{"type": "text", "text": text} for text in texts])

    first = ask("aaaaa")
    assert reused(ask("bbbbb"), first) > 0.9


def test_hosted_tools_are_left_out_and_logged_once(server):
    plain = reply(server, HI, tools=[LS])
    for _ in range(2):
        hosted = reply(server, HI, tools=[WEB, LS, {"type": "mcp_toolset"}])
        assert size(hosted) == size(plain) and hosted["content"][0]["name"] == "ls"
    assert server.log.count("'web_search_20250305'") == 1
    forced = post(server, HI, tools=[WEB, LS], tool_choice={"type": "tool", "name": "web_search"})
    assert forced.status_code == 400 and "hosted" in forced.text


def test_another_providers_own_work_is_passed_over(server):
    text = {"type": "text", "text": "It rains."}
    work = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": {"error_code": "x"}},
        {"type": "redacted_thinking", "data": ""},
    ]
    plain, full = (
        reply(server, HI, {"role": "assistant", "content": blocks}, HI)
        for blocks in ([text], [*work, text])
    )
    assert size(plain) == size(full)


def test_a_deferred_tool_is_callable_once_found_and_keeps_the_cache(server):
    system = "Find tools. " * 50
    first = reply(server, HI, tools=[SEARCH], system=system)
    tools = [LS | {"defer_loading": True}, SEARCH]
    found = exchange([{"type": "tool_reference", "tool_name": "ls"}])
    second = reply(server, HI, *found, tools=tools, system=system)
    assert reused(second, first) > 0.9 and second["content"][0]["input"] == {"path": "."}
    tools[0]["description"] += "12345"
    assert size(reply(server, HI, *found, tools=tools, system=system)) == size(second) + 5
    assert size(reply(server, HI, tools=tools, system=system)) > size(first)


def test_a_system_message_may_add_a_tool(server):
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": LS}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "search"}}
    change = {"role": "system", "content": [added, removed]}
    assert reply(server, HI, change)["content"][0]["name"] == "ls"


@pytest.mark.parametrize(
    "history",
    [
        exchange([IMAGE, {"type": "document"}, {"type": "tool_reference", "tool_name": "gone"}]),
        exchange("Read.", {"type": "document"}),
        exchange("Failed.", arguments='{"path": "va'),
        [*exchange("Read."), {"role": "system", "content": "Hurry."}],
        [{"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}, HI],
    ],
)
def test_these_histories_are_read(server, history):
    assert size(reply(server, HI, *history)) > size(reply(server, HI))


@pytest.mark.parametrize(
    "block",
    [
        IMAGE,
        {"type": "text"},
        {"type": "tool_use", "id": "c"},
        {"type": "tool_result", "tool_use_id": "c", "content": 5},
    ],
)
def test_these_blocks_are_refused(server, block):
    assert post(server, {"role": "user", "content": [block]}).status_code == 400


def test_documents_are_tokenized(server):
    chat = {"messages": [HI], "documents": [{"text": "Plums are ripe."}]}
    tokens = server.http.post("/tokenize", json=chat).json()["tokens"]
    assert "Plums are ripe." in server.http.post("/detokenize", json={"tokens": tokens}).text
    usage = server.http.post("/v1/chat/completions", json=chat).json()["usage"]
    assert usage["prompt_tokens"] == len(tokens)


@pytest.mark.parametrize("path", ["/", "/api/hello"])
def test_a_probe_of_the_base_url_is_answered(server, path):
    assert server.http.head(path).status_code == 200
