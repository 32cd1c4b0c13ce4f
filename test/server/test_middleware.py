"""Keys, request ids, CORS and TLS."""

import re
import socket
import ssl
import subprocess

import httpx
import openai
import pytest

from chitu.config.schema import MASKED_KEY, ApiKey, Config, ServeConfig
from chitu.errors import ChituError
from chitu.server.app import create_app
from chitu.server.preflight import check_keys, tls_context
from support.server import PATIENCE, Server, wait_until

PLAIN, URGENT = "plain-s3cret", "ürgent:s3cret"
KEYS = f"serve.api_keys=[{{key:{PLAIN}}},{{key:'{URGENT}',priority:5}}]"
ORIGIN = "https://app.example"
SHORT = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def locked(checkpoint):
    settings = [f"cors_origins=[{ORIGIN}]", "log_level_http=debug"]
    settings = [
        f"serve.{setting}" for setting in (*settings, "log_level=debug", "log_requests=true")
    ]
    with Server(checkpoint, KEYS, *settings, key=PLAIN) as server:
        yield server.ready()
        assert "s3cret" not in server.log and "Traceback" not in server.log


@pytest.fixture
def keyless(locked):
    with httpx.Client(base_url=locked.url, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem", folder / "key.pem"


def every_route(routes):
    for route in routes:
        if included := getattr(route, "original_router", None):
            yield from every_route(included.routes)
        else:
            yield from ((method, route.path) for method in route.methods)


def test_every_route_but_health_and_the_page_needs_a_key(locked, keyless):
    routes = set(every_route(create_app(Config()).routes))
    assert {("GET", "/"), ("GET", "/openapi.json"), ("POST", "/v1/completions")} < routes
    for method, template in routes:
        path = re.sub(r"{.*?}", "x", template)
        wrong = keyless.request(method, path, headers={"Authorization": "Bearer wrong-s3cret"})
        statuses = {keyless.request(method, path).status_code, wrong.status_code}
        is_public = method == "GET" and re.fullmatch(r"/|/health|/page/.*", path)
        assert statuses == ({200} if is_public else {401}), (method, path)
        assert locked.http.request(method, path).status_code != 401, (method, path)


@pytest.mark.parametrize(
    ("status", "request_"),
    [
        (200, {"headers": {"Authorization": f"bearer  {PLAIN}"}}),
        (200, {"headers": {"Authorization": f"Bearer {URGENT}".encode()}}),
        (200, {"headers": {"x-api-key": PLAIN}}),
        (200, {"auth": ("anyone", URGENT)}),
        (200, {"json": SHORT | {"api_key": PLAIN}}),
        (200, {"json": SHORT | {"api_key": URGENT}, "headers": {"Authorization": "Bearer none"}}),
        (401, {"headers": {"Authorization": f"Bearer {PLAIN[:-1]}"}}),
        (401, {"headers": {"Authorization": f"Bearer {PLAIN}x"}}),
        (401, {"headers": {"Authorization": "Bearer"}}),
        (401, {"headers": {"Authorization": "Basic A"}}),
        (401, {"auth": (PLAIN, "")}),
        (401, {"auth": ("", PLAIN), "headers": {"Sec-Fetch-Site": "cross-site"}}),
        (401, {"json": SHORT | {"api_key": [PLAIN]}}),
        (401, {"json": None, "content": b'{"a":' + b"[" * 10000}),
    ],
)
def test_ways_to_send_a_key(keyless, status, request_):
    assert keyless.post("/v1/completions", **{"json": SHORT} | request_).status_code == status


def test_only_the_pages_own_files_are_public(keyless):
    script = keyless.get("/page/main.js")
    assert script.headers["content-type"].startswith("text/javascript")
    known = {"If-None-Match": script.headers["etag"]}
    assert keyless.get("/page/main.js", headers=known).status_code == 304
    assert keyless.get("/page/api.js", headers=known).status_code == 200
    for path in ("/page/", "/page/%2e%2e/app.py", "/page/%2e%2e/v1/models", "/page/main.js/"):
        assert keyless.get(path).status_code == 401, path
    assert keyless.post("/page/main.js").status_code == 401


def test_a_401_is_in_the_format_of_its_api(locked, keyless):
    with pytest.raises(openai.AuthenticationError, match="missing or wrong") as refusal:
        locked.openai.with_options(api_key="wrong").models.list()
    assert refusal.value.request_id
    assert keyless.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert keyless.get("/v1/models").headers["www-authenticate"] == "Bearer"


@pytest.mark.slow
def test_a_keys_priority_applies_without_validation(checkpoint):
    settings = ["serve.validate_api_key=false", "infer.max_reqs=1", "serve.log_level=warning"]
    with Server(checkpoint, KEYS, *settings) as server:
        server.ready().engine.suspend()  # so that all three are in the queue together
        endless = {"max_tokens": 10000, "ignore_eos": True, "stream": True}
        first = server.complete("Hi", **endless)
        early = server.complete("Hi", **endless)
        urgent = server.complete("Hi", api_key=URGENT, max_tokens=1, stream=True)
        server.engine.resume()
        wait_until(lambda: server.metric("generated_tokens_total"))
        first.close()
        assert len(list(urgent)) == 1
        assert server.metric("generated_tokens_total") < 10000  # it did not wait for `early`
        early.close()
        assert " INFO " not in server.log


def cached_tokens(server, key, token, **fields):
    reply = server.http.post(
        "/v1/completions",
        json={"prompt": [token] * 100, "max_tokens": 1, **fields},
        headers={"Authorization": f"Bearer {key}".encode()},
    )
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_one_key_cannot_tell_what_another_has_sent(locked):
    assert [cached_tokens(locked, key, 11) for key in (PLAIN, URGENT) * 2] == [0, 0, 96, 96]


def test_only_the_same_salt_shares_pages(locked):
    salts = [None, "a", "b", "a", None]
    assert [cached_tokens(locked, PLAIN, 12, cache_salt=s) for s in salts] == [0, 0, 0, 96, 96]
    assert cached_tokens(locked, URGENT, 12, cache_salt="a") == 0


def test_a_key_flushes_only_its_own_cache(locked):
    def hits():
        own = [cached_tokens(locked, PLAIN, 13, cache_salt=salt) for salt in (None, "a")]
        return [*own, cached_tokens(locked, URGENT, 13)]

    hits()
    locked.http.post("/flush_cache").raise_for_status()
    assert hits() == [0, 0, 96]


def test_request_ids(locked):
    def echo(given, **fields):
        headers = {"X-Request-Id": given}
        reply = locked.http.post("/v1/completions", json=SHORT | fields, headers=headers)
        return reply.headers["x-request-id"]

    assert echo("mine-1") == echo("mine-1", stream=True) == echo("mine-1", n=0) == "mine-1"
    made = {echo(unfit) for unfit in ("", "two words", "x" * 129)}
    assert len(made) == 3 and all(name.startswith("req_") for name in made)


def test_the_access_log(locked, tiny):
    for server in (locked, tiny):
        server.http.get("/v1/models")
    assert '"GET /v1/models HTTP/1.1" 200' in locked.log
    assert "GET /v1/models" not in tiny.log


def test_cors(keyless, tiny):
    def preflight(http, origin):
        headers = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return http.options("/v1/completions", headers=headers)

    allowed = "access-control-allow-origin"
    assert preflight(keyless, ORIGIN).raise_for_status().headers[allowed] == ORIGIN
    assert allowed not in preflight(keyless, "https://other.example").headers
    assert allowed not in preflight(tiny.http, ORIGIN).headers
    assert keyless.get("/v1/models", headers={"Origin": ORIGIN}).headers[allowed] == ORIGIN


@pytest.mark.slow
def test_tls(checkpoint, certificate):
    cert, key = certificate
    settings = [f"serve.ssl_certfile={cert}", f"serve.ssl_keyfile={key}", "serve.client_timeout=2"]
    with Server(checkpoint, *settings) as server:
        url = server.url.replace("http", "https")
        wait_until(lambda: f"at {url}" in server.log)
        trust = ssl.create_default_context(cafile=cert)
        with httpx.Client(base_url=url, verify=trust, trust_env=False) as https:
            reply = https.post("/v1/completions", json=SHORT | {"stream": True})
            assert reply.text.endswith("data: [DONE]\n\n")
            assert server.health() is None
            with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as silent:
                assert silent.recv(1) == b""  # a handshake has the same deadline as headers
            server.process.terminate()  # with an idle connection open
            assert server.exit_status() == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validate_api_key": True}, "no keys"),
        ({"api_keys": (ApiKey(key=""),)}, "empty"),
        ({"api_keys": (ApiKey(key=MASKED_KEY),)}, "--cfg job"),
        ({"api_keys": (ApiKey(key="a"), ApiKey(key="a", priority=2))}, "twice"),
    ],
)
def test_keys_that_cannot_work(settings, message):
    with pytest.raises(ChituError, match=message):
        check_keys(ServeConfig(**settings))


def test_certificates_that_cannot_work(certificate, tmp_path):
    cert, key = map(str, certificate)
    for files in [(cert, None), (None, key), (key, cert), (str(tmp_path / "missing"), key)]:
        with pytest.raises(ChituError, match=r"serve\.ssl_certfile"):
            tls_context(ServeConfig(ssl_certfile=files[0], ssl_keyfile=files[1]))
