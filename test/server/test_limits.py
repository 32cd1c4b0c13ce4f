import asyncio
import json
import socket
import threading

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chitu import LLM, SamplingParams
from chitu.frontend.client import MEDIUM, SMALL, TextThreadPools
from chitu.frontend.errors import RequestError
from chitu.server.batches.routes import MAX_UPLOAD_BYTES
from chitu.server.body import MAX_CONTAINERS, MAX_NESTING, MAX_STRINGS, MAX_VALUES, decode_fields
from support.server import PATIENCE, Server, wait_until

LIMIT = 100_000


@pytest.fixture(scope="module")
def small(checkpoint):
    limits = ["infer.max_reqs=2", "serve.max_queue=1", f"serve.max_body_bytes={LIMIT}"]
    with Server(checkpoint, *limits) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture
def beside_a_stream(small):
    """The engine is held, so the stream is sure to be open throughout, and then must finish."""
    wait_until(small.is_idle)
    small.engine.suspend()
    stream = small.complete("Hi", max_tokens=20, ignore_eos=True, stream=True)
    yield small
    small.engine.resume()
    assert len(list(stream)) == 20


def body(extra, size=0):
    return f'{{"prompt": "Hi", "max_tokens": 1, "extra": {extra}}}'.ljust(size).encode()


def nested(depth):
    return body("[" * (depth - 1) + "]" * (depth - 1))


@pytest.mark.parametrize(
    "content",
    [body(0, LIMIT), nested(MAX_NESTING), body(json.dumps("[" * 1000)), body([[]] * 1000)],
    ids=["size", "depth", "brackets in a string", "breadth"],
)
def test_a_body_within_the_limits(small, content):
    assert small.http.post("/v1/completions", content=content).status_code == 200


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (body(0, LIMIT + 1), 413, "100,000 bytes"),
        (body(0, 5 * 2**20), 413, "100,000 bytes"),
        ([body(0, LIMIT), b" "], 413, "100,000 bytes"),
        (nested(MAX_NESTING + 1), 400, "64 levels"),
        (nested(10_000), 400, "64 levels"),
    ],
    ids=["a byte over", "5 MB", "chunked", "a level over", "10,000 deep"],
)
def test_a_body_beyond_the_limits(beside_a_stream, content, status, message):
    reply = beside_a_stream.http.post("/v1/completions", content=content)
    assert reply.status_code == status and message in reply.json()["error"]["message"]
    assert beside_a_stream.health() == 200


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('[]{}"\\ a'), min_size=1))
def test_no_string_hides_or_adds_a_level(texts):
    value = texts
    for _ in range(MAX_NESTING - 2):
        value = [texts[0], value]
    assert decode_fields(body(json.dumps(value)))["extra"] == value
    with pytest.raises(RequestError, match="nested"):
        decode_fields(body(json.dumps([*texts, value])))


def test_too_many_arrays():
    assert decode_fields(body([[]] * (MAX_CONTAINERS - 2)))
    with pytest.raises(RequestError, match="200,000 arrays"):
        decode_fields(body([[]] * (MAX_CONTAINERS - 1)))


def test_too_many_strings_or_values():
    assert decode_fields(body(json.dumps([","] * (MAX_STRINGS - 4))))
    assert decode_fields(body([0] * (MAX_VALUES - 2)))
    with pytest.raises(RequestError, match="400,000 strings"):
        decode_fields(body(json.dumps([""] * (MAX_STRINGS - 3))))
    with pytest.raises(RequestError, match="1,100,000 values"):
        decode_fields(body([0] * (MAX_VALUES - 1)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({f"key{number}": 0 for number in range(1001)}, "1,000 fields"),
        ({"prompt": [5] * 400, "n": 128, "echo": True, "logprobs": 20}, "1,048,576 logprobs"),
        ({"n": 128, "max_tokens": 400, "logprobs": 20}, "1,048,576 logprobs"),
        ({"prompt": [5] * 10_000, "n": 128}, "1,048,576 prompt tokens"),
        ({"prompt": ["a"] * 8, "n": 128, "guided_choice": ["a" * 20_000]}, "characters of grammar"),
    ],
)
def test_a_request_that_would_hold_up_others(tiny, fields, message):
    reply = tiny.http.post("/v1/completions", json={"prompt": "Hi"} | fields)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_small_work_does_not_queue_behind_large_work_or_grammars():
    async def run_small():
        thread_pools, gate = TextThreadPools(threads=1), threading.Event()
        slow = [(SMALL + 1, False), (MEDIUM + 1, False), (0, True)] * 5
        held = asyncio.gather(*(thread_pools.run(n, gate.wait, waits=kind) for n, kind in slow))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(thread_pools.run(SMALL, lambda: "done"), PATIENCE)
        finally:
            gate.set()
            await held

    assert asyncio.run(run_small()) == "done"


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_written_on_a_thread_is_whole(tiny, stream):
    reply = tiny.complete([5] * 300, n=2, echo=True, logprobs=20, max_tokens=0, stream=stream)
    choices = [c for chunk in (reply if stream else [reply]) for c in chunk.choices]
    assert [len(choice.logprobs.top_logprobs) for choice in choices] == [300, 300]


@pytest.mark.parametrize(
    ("path", "limit"), [("/v1/completions", LIMIT), ("/v1/files", MAX_UPLOAD_BYTES)]
)
def test_a_declared_length_is_refused_before_the_body_is_sent(small, path, limit):
    with socket.create_connection(("127.0.0.1", small.port), PATIENCE) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {limit + 1}\r\n"
            "Content-Type: multipart/form-data; boundary=x\r\n\r\n".encode()
        )
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_an_upload_has_a_limit_of_its_own(small):
    assert small.openai.files.create(file=b"x" * (LIMIT * 20), purpose="batch").bytes == LIMIT * 20


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue(beside_a_stream, stream):
    server = beside_a_stream
    with pytest.raises(openai.RateLimitError, match=r"serve\.max_queue") as refusal:
        server.complete("Hi", n=3, stream=stream)
    assert refusal.value.response.headers["retry-after"] == "1"
    server.complete("Hi", n=2, stream=True).close()  # the refused choices hold no place


def test_more_choices_than_the_queue_could_ever_hold(small):
    with pytest.raises(openai.BadRequestError, match=r"4 choices.*holds 3"):
        small.complete("Hi", n=4)


def test_the_llm_class_has_no_queue_limit(checkpoint):
    with LLM(checkpoint, max_reqs=1, max_queue=0) as llm:
        assert len(llm.generate(["Hi"] * 5, SamplingParams(max_tokens=1))) == 5


def test_a_batch_waits_for_room_in_the_queue(small):
    wait_until(small.is_idle)
    with small.complete("Hi", n=3, max_tokens=10000, ignore_eos=True, stream=True):
        small.engine.suspend()
        line = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
        batch = small.start_batch(json.dumps(line | {"body": {"prompt": "Hi"}}).encode())
        wait_until(lambda: small.openai.batches.retrieve(batch.id).status == "in_progress")
    small.engine.resume()
    assert small.finished_batch(batch).request_counts.completed == 1
