"""Stored responses, and conversations that continue them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import openai
import pytest
from openai.types.responses import ResponseItemList
from starlette.exceptions import HTTPException

from chitu.frontend.errors import EngineError, RequestError
from chitu.server.responses.reply import ResponsesReply
from chitu.server.responses.store import ResponseStore, StoredItem, StoredResponse
from chitu.server.responses.tools import ToolCatalog
from support import scripted
from support.server import PATIENCE, Server

OTHER = {"Authorization": "Bearer other"}
ROOM = 400_000

AGENT = """
import sys
from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)

@function_tool
def weather(city: str) -> str:
    print("asked about", city)
    return "17 degrees"

client = AsyncOpenAI(base_url=sys.argv[1], api_key="mine")
agent = Agent(name="a", model=OpenAIResponsesModel("any", client), tools=[weather])
first = Runner.run_sync(agent, "How warm is Paris?")
second = Runner.run_sync(agent, "Thanks.", previous_response_id=first.last_response_id)
print(second.final_output, second.last_response_id)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # A strict tool's grammar would take a single token between angle brackets for a special one.
    call = scripted.call("weather", city="Par|is").split("|")
    folder = scripted.save_scripted(tmp_path_factory.mktemp("model"), call, "Mild.", context=4096)
    settings = [
        "infer.max_reqs=2",
        "models.reasoning_parser=none",
        "serve.api_keys=[{key: mine}, {key: other}]",
        f"serve.response_store_bytes={ROOM}",
        f"serve.max_body_bytes={ROOM * 2}",
    ]
    with Server(folder, *settings, key="mine") as server:
        yield server.ready()
        assert "Traceback" not in server.log


def create(server, items="Hi", **fields):
    return server.openai.responses.create(model="any", input=items, temperature=0, **fields)


def ballast(size):
    """It takes room in the store, and none in the prompt."""
    return [{"role": "user", "content": "Hi"}, {"type": "web_search_call", "pad": "x" * size}]


def test_a_chain_makes_the_prompt_of_its_whole_history_without_old_instructions(server):
    history, previous = [], None
    for text in ("One.", "Two.", "Three."):
        reply = create(server, text, previous_response_id=previous, instructions=f"{text} " * 9)
        history.append({"role": "user", "content": text})
        whole = create(server, history, instructions=reply.instructions, store=False)
        assert reply.usage.input_tokens == whole.usage.input_tokens
        assert reply.previous_response_id == previous
        history, previous = history + [item.model_dump() for item in reply.output], reply.id

    page = server.http.get(f"/v1/responses/{previous}/input_items", params={"limit": 2}).json()
    assert ResponseItemList.model_validate(page).has_more
    assert page["data"][0]["content"] == [{"type": "input_text", "text": "Three."}]
    listed = server.openai.responses.input_items.list(previous, order="asc", limit=2)
    assert [item.role for item in listed] == ["user", "assistant"] * 2 + ["user"]


def test_a_streamed_response_is_there_by_its_last_event(server):
    for event in create(server, stream=True, metadata={"a": "b"}):
        if event.type == "response.completed":
            stored = server.openai.responses.retrieve(event.response.id)
    assert stored == event.response and stored.store


def test_a_reference_stands_for_a_stored_item(server):
    user = {"role": "user", "content": "Hi", "id": "mine_1"}
    [said] = create(server, [user]).output
    referred = create(server, [{"id": "mine_1"}, {"type": "item_reference", "id": said.id}, user])
    spelled = create(server, [user, said.model_dump(), user])
    assert referred.usage.input_tokens == spelled.usage.input_tokens
    assert len({item.id for item in server.openai.responses.input_items.list(referred.id)}) == 3


def test_another_keys_response_looks_like_a_deleted_one(server):
    reply = create(server)
    path = f"/v1/responses/{reply.id}"

    def attempts(**options):
        bodies = [{"previous_response_id": reply.id}, {"input": [{"id": reply.output[0].id}]}]
        replies = [server.http.post("/v1/responses", json=body, **options) for body in bodies]
        replies += [server.http.get(path + tail, **options) for tail in ("", "/input_items")]
        return [(r.status_code, r.text) for r in (*replies, server.http.delete(path, **options))]

    foreign = attempts(headers=OTHER)
    assert server.http.delete(path).json()["deleted"]
    assert foreign == attempts() and {status for status, _ in foreign} == {404}


def test_a_chain_with_a_gap_is_refused(server):
    first = create(server)
    second = create(server, previous_response_id=first.id)
    server.openai.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match=f"continues {first.id}"):
        create(server, previous_response_id=second.id)
    assert server.openai.responses.retrieve(second.id) == second


def test_ids_do_not_follow_the_requests(server):
    ids = {create(server, extra_headers={"X-Request-Id": "same"}).id for _ in range(2)}
    assert len(ids) == 2 and "same" not in str(ids)


def test_what_is_not_stored_says_so(server):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": {"input": "Hi"}}
    batch = server.finished_batch(server.start_batch(json.dumps(line).encode(), line["url"]))
    batched = server.openai.files.content(batch.output_file_id).json()["response"]["body"]
    unwanted, too_large = create(server, store=False), create(server, ballast(ROOM))
    for reply in (batched, unwanted.model_dump(), too_large.model_dump()):
        assert reply["store"] is False
        assert server.http.get(f"/v1/responses/{reply['id']}").status_code == 404


def test_references_cannot_multiply_an_item_beyond_a_body(server):
    user, large = ballast(ROOM * 3 // 4)
    create(server, [user, large | {"id": "large"}])
    assert create(server, [user, {"id": "large"}], store=False).status == "completed"
    with pytest.raises(openai.BadRequestError, match="max_body_bytes"):
        create(server, [user, *[{"id": "large"}] * 3])


@pytest.mark.skipif(not find_spec("agents"), reason="openai-agents is not installed")
def test_the_agents_sdk_continues_a_conversation(server):
    command = [sys.executable, "-c", AGENT, f"{server.url}/v1"]
    env = os.environ | {"OPENAI_AGENTS_DISABLE_TRACING": "1"}
    run = subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE)
    assert run.returncode == 0, run.stderr
    *said, last = run.stdout.split()
    # The model would call the tool again if the second turn had lost the first one's result.
    assert said == ["asked", "about", "Paris", "Mild."]
    assert server.openai.responses.retrieve(last).previous_response_id


@pytest.mark.parametrize(
    ("error", "code"), [(RequestError("No."), "invalid_prompt"), (EngineError(), "server_error")]
)
def test_a_failed_stream_says_whose_fault_it_is(error, code):
    saved = []
    reply = ResponsesReply(SimpleNamespace(model="m"), {}, ToolCatalog([]), saved.append)
    [event] = reply.on_error(error)
    assert event["response"]["error"]["code"] == code and not saved


def test_an_aborted_response_is_not_stored():
    saved = []
    reply = ResponsesReply(SimpleNamespace(model="m"), {}, ToolCatalog([]), saved.append)
    reply.whole([])
    reply.end()
    assert not saved


def stored(id_, size=10_000, previous=None):
    item = StoredItem(f"item_{id_}", b"x" * size)
    return StoredResponse(id=id_, previous=previous, head=b"{}", input=[item], output=[])


def test_a_flood_leaves_another_key_its_share():
    store = ResponseStore(100_000)
    for number in range(20):
        assert store.add("quiet", stored(f"q{number}"))
    for number in range(100):
        assert store.add("loud", stored(f"l{number}")) and store.size <= store.limit
    assert not store.add("loud", stored("huge", 90_000))
    assert all(store.get("quiet", f"q{number}") for number in range(16, 20))
    assert all(store.get("loud", f"l{number}") for number in range(96, 100))
    with pytest.raises(HTTPException):
        store.item("quiet", "item_q0")


def test_a_chain_in_use_outlasts_newer_responses_and_grows_linearly():
    store, previous = ResponseStore(100 * 12_000), None
    for number in range(90):
        if previous:
            assert len(store.chain("key", previous)) == number
        store.add("key", stored(f"c{number}", previous=previous))
        store.add("key", stored(f"single{number}"))
        previous = f"c{number}"
    with pytest.raises(HTTPException):
        store.get("key", "single0")


def test_threads_share_the_store():
    store = ResponseStore(100_000)

    def fill(thread):
        return all(store.add(f"key{thread % 2}", stored(f"{thread}_{n}")) for n in range(2000))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(fill, range(4)))
    assert 80_000 < store.size <= store.limit
