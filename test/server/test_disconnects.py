import json
import socket

import pytest

from support.server import wait_until

TOKENS = 16000  # each request would run far longer than its test does


def connect(server, **fields):
    """A request on a bare socket, which can disconnect before any reply has begun."""
    body = json.dumps({"prompt": [5], "max_tokens": TOKENS, "ignore_eos": True} | fields).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


@pytest.fixture
def generated(tiny):
    wait_until(tiny.is_idle)
    before = tiny.metric("generated_tokens_total")
    return lambda: tiny.metric("generated_tokens_total") - before


@pytest.mark.parametrize("stream", [False, True])
def test_while_decoding(tiny, generated, stream):
    with connect(tiny, n=3, stream=stream):
        wait_until(lambda: generated() > 3)
        assert tiny.metric("running_requests") == 3
        assert tiny.metric("kv_cache_usage_ratio") > 0
    wait_until(tiny.is_idle)
    assert generated() < 3 * TOKENS


@pytest.mark.parametrize("stream", [False, True])
def test_while_prefilling(tiny, generated, stream):
    with connect(tiny, prompt=[6 + stream] * 8000, max_tokens=8000, n=3, stream=stream):
        wait_until(lambda: tiny.metric("running_requests"))
    wait_until(tiny.is_idle)
    assert generated() < 3 * 8000


@pytest.mark.parametrize("stream", [False, True])
def test_while_queued(tiny, generated, stream):
    with connect(tiny, n=4):
        wait_until(lambda: tiny.metric("running_requests") == 4)
        with connect(tiny, n=3, stream=stream):
            wait_until(lambda: tiny.metric("waiting_requests") == 3)
        wait_until(lambda: tiny.metric("waiting_requests") == 0)
        assert tiny.metric("running_requests") == 4
    wait_until(tiny.is_idle)
    assert generated() < 4 * TOKENS


def test_before_the_request_is_admitted(tiny, generated):
    connect(tiny).close()
    with socket.create_connection(("127.0.0.1", tiny.port)) as halfway:
        halfway.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: t\r\nContent-Length: 99\r\n\r\n{")
    assert tiny.complete([5], max_tokens=20, ignore_eos=True).usage.completion_tokens == 20
    wait_until(tiny.is_idle)
    assert generated() < TOKENS
