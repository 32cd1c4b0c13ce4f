"""The lines of a batch's input file, and those of its output and error files."""

import hashlib
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from chitu.frontend.errors import RequestError, checked
from chitu.server.batches.input_file import numbered_texts
from chitu.server.batches.journal import Result
from chitu.server.batches.records import Problem, new_id
from chitu.server.incoming import decode_fields

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
ENDPOINTS = get_args(Endpoint)

_FIRST_FIELD = re.compile(r'\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,1024}")')


@dataclass
class Line:
    number: int  # as an editor counts
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    fault: str | None = None  # why it can't be run

    def answered(self, status: int, request_id: str, body: bytes) -> Result:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        return self._result(status == 200, response, None)

    def unanswered(self, code: str, reason: str) -> Result:
        return self._result(False, None, Problem(code, f"Line {self.number}: {reason}"))

    def _result(self, succeeded: bool, response: object, error: Problem | None) -> Result:
        fields = {
            "id": new_id("batch_req_"),
            "custom_id": self.custom_id,
            "response": response,
            "error": error,
        }
        return Result(self.number, succeeded, msgspec.Raw(msgspec.json.encode(fields)))


class _Call(msgspec.Struct):
    custom_id: str
    method: str
    url: str
    body: dict[str, Any]


def read_lines(path: Path, endpoints: Collection[str], max_bytes: int) -> Iterator[Line]:
    seen: set[bytes] = set()
    for number, text, is_too_long in numbered_texts(path, max_bytes):
        line = Line(number)
        try:
            if is_too_long:
                line.custom_id = _leading_id(text)
                limit = f"{max_bytes:,} bytes (serve.max_body_bytes)"
                raise RequestError(f"It is over the limit of {limit}.")
            fields = decode_fields(text.encode())
            if isinstance(fields.get("custom_id"), str):
                line.custom_id = fields["custom_id"]  # so that any other fault can be traced
            call = checked(fields, _Call)
            line.url, line.body = call.url, _body(call, endpoints, seen)
        except RequestError as error:
            line.fault = str(error)
        yield line


def _leading_id(start: str) -> str | None:
    """Of a line that is too long to decode, if it begins with its `custom_id`, as most do."""
    with suppress(ValueError):
        if match := _FIRST_FIELD.match(start):
            return msgspec.json.decode(match[1], type=str)
    return None


def _body(call: _Call, endpoints: Collection[str], seen: set[bytes]) -> bytes:
    digest = hashlib.sha256(call.custom_id.encode()).digest()  # an id may be as long as its line
    if digest in seen:
        raise RequestError("An earlier line has the same.", "custom_id")
    seen.add(digest)
    if call.method.upper() != "POST":
        raise RequestError("It must be POST.", "method")
    if call.url not in endpoints:
        raise RequestError(f"In this batch it must be {' or '.join(endpoints)}.", "url")
    if call.body.get("stream"):
        raise RequestError("A batch can't stream.", "body.stream")
    return msgspec.json.encode(call.body)
