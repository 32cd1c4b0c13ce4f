"""Clients that stall, or that hold more than their share, on real sockets."""

import json
import resource
import socket
import sys
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import psutil
import pytest

from support.server import PATIENCE, Server, wait_until

pytestmark = pytest.mark.slow

KEY = "s3cret"
FILES = 256
LIMITED = (
    *(sys.executable, "-c"),
    f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, ({FILES}, {FILES}));"
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])",
)


@pytest.fixture(scope="module")
def impatient(checkpoint):
    settings = ["serve.client_timeout=1", "infer.max_seq_len=16384"]
    with Server(checkpoint, *settings) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def patient(checkpoint):
    """Nothing times out here, and it may open few files."""
    settings = [f"serve.api_keys=[{{key:{KEY}}}]", "serve.client_timeout=3600", "infer.max_reqs=2"]
    with Server(checkpoint, *settings, key=KEY, python=LIMITED) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def connect(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(data)
    return connection


def head(length, path="/v1/completions", key=None):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"]
    return "\r\n".join([*lines, *([f"x-api-key: {key}"] if key else []), "\r\n"]).encode()


def post(key=None, **fields):
    body = json.dumps(fields).encode()
    return head(len(body), key=key) + body


def until_closed(connection):
    received = b""
    with connection, suppress(ConnectionResetError):
        while data := connection.recv(1 << 16):
            received += data
    return received


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"GET /health HTTP/1.1\r\nHo", b"HTTP/1.1 408"),
        (head(100) + b"{", b"HTTP/1.1 408"),
        (head(100, "/nowhere") + b"{", b"HTTP/1.1 404"),  # answered, with its body still to come
    ],
)
def test_a_request_that_stalls_is_closed(impatient, sent, answer):
    received = until_closed(connect(impatient, sent))
    assert received[:12] == answer and received.count(b"HTTP/1.1") <= 1


@pytest.mark.parametrize("start", [b"GET /health HTTP/1.1\r\nA: ", head(10_000)])
def test_a_trickle_does_not_keep_a_request_alive(impatient, start):
    with connect(impatient, start) as connection:
        connection.settimeout(0.1)
        for _ in range(10 * PATIENCE):
            with suppress(TimeoutError):
                assert connection.recv(12) == b"HTTP/1.1 408"
                return
            connection.sendall(b" ")
    pytest.fail("it was never closed")


def test_a_stray_line_end_does_not_keep_a_connection_alive(impatient):
    connection = connect(impatient, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert connection.recv(12) == b"HTTP/1.1 200"
    connection.sendall(b"\r\n")
    assert until_closed(connection).endswith(b'{"status":"ok"}')


def test_an_offer_of_http2_is_declined(impatient):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    reply = impatient.http.post("/tokenize", json={"prompt": "Hi"}, headers=headers)
    assert reply.json()["count"] == 2


def test_a_reply_may_take_longer_than_a_request(impatient):
    impatient.engine.suspend()
    with connect(impatient, post(prompt="Hi", max_tokens=1)) as waiting:
        for _ in range(3):  # each takes a whole timeout
            until_closed(connect(impatient))
        impatient.engine.resume()
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_stops_reading_loses_its_slots(impatient):
    request = post(prompt="Hi", n=32, max_tokens=16000, ignore_eos=True, stream=True)
    with connect(impatient, request):
        wait_until(lambda: impatient.metric("running_requests"))
        wait_until(impatient.is_idle)
        assert (
            'chitu_finished_requests_total{reason="abort"} 32'
            in impatient.http.get("/metrics").text
        )


@pytest.mark.parametrize(
    "headers", [b"A: " + b"x" * 40_000, b"A: " + b"x" * 40_000 + b"\r\n\r\n", b"A: b\r\n" * 200]
)
def test_headers_have_a_limit(patient, headers):
    received = until_closed(connect(patient, b"GET /health HTTP/1.1\r\n" + headers))
    assert received.startswith(b"HTTP/1.1 431")


def test_silent_connections_make_way(patient):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * FILES:
        pytest.skip("the test itself may open too few files")
    with ExitStack() as stack:
        for _ in range(FILES + 50):
            stack.enter_context(connect(patient))
        wait_until(lambda: patient.health() == 200)
        assert patient.complete("Hi", max_tokens=1).usage.completion_tokens == 1


def test_running_requests_leave_room_for_probes(patient):
    patient.engine.suspend()
    request, statuses = post(KEY, prompt="Hi", max_tokens=1, stream=True), set()
    with ExitStack() as stack:
        stack.callback(patient.engine.resume)
        for _ in range(FILES):
            statuses.add(stack.enter_context(connect(patient, request)).recv(12))
        assert statuses == {b"HTTP/1.1 200", b"HTTP/1.1 503"} and patient.health() == 200


def test_half_sent_bodies_are_bounded_and_hold_up_nobody(patient):
    front, size = psutil.Process(patient.process.pid), 16 * 2**20
    before = front.memory_info().rss
    with ExitStack() as stack:
        for key in [None, KEY] * 20:
            stack.enter_context(connect(patient, head(size, key=key) + b" " * (size - 1)))
        assert front.memory_info().rss - before < 8 * size
        large = json.dumps({"prompt": "Hi", "max_tokens": 1}).ljust(size)
        assert patient.http.post("/v1/completions", content=large).status_code == 200


def test_bodies_that_overflow_to_disk_arrive_whole(patient):
    text, size = "".join(f"{number} " for number in range(3000)), 12 * 2**20
    body = json.dumps({"api_key": KEY, "prompt": text}).rjust(size).encode()
    with ExitStack() as stack:
        request = head(size, "/tokenize") + body
        connections = [stack.enter_context(connect(patient, request[:-1])) for _ in range(5)]
        for connection in connections:
            connection.sendall(request[-1:])
            reply = HTTPResponse(connection)
            reply.begin()
            assert json.load(reply)["tokens"] == list(text.encode())
