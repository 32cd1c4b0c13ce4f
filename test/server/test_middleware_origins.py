"""A web page in the user's browser is not a local client."""

import asyncio

import httpx
import pytest
from starlette.responses import Response

from chitu.config.schema import ApiKey, ServeConfig
from chitu.server.middleware import OriginMiddleware

EVIL = "https://evil.example"
KEYED = {"api_keys": (ApiKey(key="k"),)}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/files", "/flush_cache", "/v1/messages"])
def test_another_sites_page_cannot_post(tiny, path):
    headers = {"Origin": EVIL, "Content-Type": "text/plain"}
    reply = tiny.http.post(path, content=b'{"prompt": "Hi"}', headers=headers)
    assert reply.status_code == 403 and "serve.cors_origins" in reply.json()["error"]["message"]


def test_a_name_that_was_pointed_at_this_machine_reads_nothing(tiny):
    file = tiny.openai.files.create(file=b"private", purpose="batch")
    reply = tiny.http.get(f"/v1/files/{file.id}/content", headers={"Host": "evil.example"})
    assert reply.status_code == 403 and "serve.allowed_hosts" in reply.json()["error"]["message"]
    tiny.openai.files.delete(file.id)


def status(headers, arrived_at="127.0.0.1", **settings):
    async def ask():
        transport = httpx.ASGITransport(OriginMiddleware(Response(), ServeConfig(**settings)))
        async with httpx.AsyncClient(transport=transport) as http:
            return (await http.post(f"http://{arrived_at}:8000", headers=headers)).status_code

    return asyncio.run(ask())


@pytest.mark.parametrize(
    ("expected", "headers", "settings"),
    [
        (200, {}, {}),
        (200, {"Origin": "http://127.0.0.1:8000"}, {}),
        (200, {"Origin": "http://localhost:1", "Host": "localhost:1"}, {}),  # through a tunnel
        (200, {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}, {}),  # a proxy
        (200, {"Origin": "vscode-webview://abc"}, {}),
        (200, {"Origin": EVIL}, {"cors_origins": ("https://Evil.example/",)}),
        (200, {"Origin": EVIL}, {"cors_origins": ("*",)}),
        (403, {"Origin": "http://127.0.0.1:3000"}, {}),
        (403, {"Origin": "null"}, {}),
        (403, {"Origin": EVIL, "Sec-Fetch-Site": "cross-site"}, KEYED),
        (403, {"Origin": EVIL}, {"arrived_at": "192.0.2.1"}),
        (200, {"Host": "LOCALHOST.:9"}, {}),
        (200, {"Host": "app.localhost"}, {}),
        (200, {"Host": "host.docker.internal:8000"}, {}),
        (200, {"Host": "my-chitu_1:8000"}, {"allowed_hosts": ("localhost",)}),
        (200, {"Host": "[::1]:8000"}, {}),
        (200, {"Host": "0.0.0.0:8000"}, {}),
        (200, {"Host": "llm.example:443"}, {"allowed_hosts": ("https://LLM.example",)}),
        (200, {"Host": "llm.example"}, {"allowed_hosts": ("*",)}),
        (200, {"Host": "llm.example"}, KEYED),
        (200, {"Host": "llm.example"}, {"host": "0.0.0.0", "arrived_at": "192.0.2.1"}),
        (403, {"Host": "evil.example"}, {"host": "0.0.0.0"}),
        (403, {"Host": "evil.example"}, KEYED | {"validate_api_key": False}),
        (403, {"Host": "evil.example:1", "Origin": "http://evil.example:1"}, {}),
        (403, {"Host": "127.0.0.1.evil.example"}, {}),
        (403, {"Host": "["}, {}),
        (
            403,
            {"Host": "other.example"},
            {"allowed_hosts": ("service",), "arrived_at": "192.0.2.1"},
        ),
    ],
)
def test_who_gets_in(expected, headers, settings):
    assert status(headers, **settings) == expected
