"""The OpenAPI document, and requests drawn from it, both valid and not."""

import hypothesis
import msgspec
import pytest
import schemathesis
from schemathesis import GenerationMode

from chitu.config.schema import Config
from chitu.server.app import create_app
from chitu.server.body import openapi_body
from support.server import Server
from support.tools import EVERYTHING

DOCUMENT = create_app(Config()).openapi()
OPERATIONS = [(method, path) for path, methods in DOCUMENT["paths"].items() for method in methods]


class Tree(msgspec.Struct):
    name: str
    size: int
    children: "list[Tree]" = []


class Sizeless(msgspec.Struct):
    size: bool = False


@pytest.fixture(scope="module")
def server(checkpoint):
    """With a short context, since many of the requests set no `max_tokens`."""
    with Server(checkpoint, "infer.max_seq_len=128") as server:
        yield server.ready()
        assert server.health() == 200 and "Traceback" not in server.log


@pytest.fixture(scope="module")
def schema(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_a_body_is_the_merge_of_its_structs():
    schema = openapi_body(Tree, Sizeless)["requestBody"]["content"]["application/json"]["schema"]
    assert schema["required"] == ["name"]
    assert schema["properties"] == {
        "name": {"type": "string"},
        "size": {"type": "boolean", "default": False},
        "children": {"type": "array", "items": {}, "default": []},
    }


@pytest.mark.slow
def test_the_document_is_valid_and_describes_every_body(schema):
    schema.validate()
    for path in ("chat/completions", "completions", "responses", "messages", "files", "batches"):
        assert DOCUMENT["paths"][f"/v1/{path}"]["post"]["requestBody"]


@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize(("method", "path"), OPERATIONS)
@pytest.mark.slow
def test_no_request_gets_a_500(schema, method, path, mode):
    operation = schema[path][method]
    if mode is GenerationMode.NEGATIVE and not (operation.body or operation.query):
        mode = GenerationMode.POSITIVE  # there is nothing to get wrong

    @hypothesis.given(operation.as_strategy(mode))
    @hypothesis.settings(
        max_examples=25 if EVERYTHING else 12,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    def send(case):
        reply = case.call()
        assert reply.status_code < 500 and b"server_error" not in reply.content, reply.text

    send()
