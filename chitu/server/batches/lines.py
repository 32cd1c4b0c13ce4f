"""The lines of a batch's input file, and those of its output and error files."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from chitu.client.errors import RequestError, checked
from chitu.server.batches.journal import Result
from chitu.server.batches.records import Problem, new_id
from chitu.server.incoming import decode_fields


@dataclass
class Line:
    number: int  # as an editor counts
    custom_id: str | None = None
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
    method: Literal["POST"]
    url: str
    body: dict[str, Any]


def read_lines(path: Path, endpoint: str) -> Iterator[Line]:
    seen: set[str] = set()
    for number, text in numbered_texts(path):
        line = Line(number)
        try:
            fields = decode_fields(text.encode(errors="surrogateescape"))
            if isinstance(fields.get("custom_id"), str):
                line.custom_id = fields["custom_id"]  # so that any other fault can be traced
            line.body = _body(checked(fields, _Call), endpoint, seen)
        except RequestError as error:
            line.fault = str(error)
        yield line


def numbered_texts(path: Path) -> Iterator[tuple[int, str]]:
    """All but blank lines, however they end, in UTF-8 or in the UTF-16 that PowerShell writes."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # Bytes that are not UTF-8 are kept as they are, and fail the line that holds them.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with path.open(encoding=encoding, errors=errors) as file:
        for number, text in enumerate(file, start=1):
            if text := text.lstrip("\ufeff").strip():  # joined files have a BOM in the middle
                yield number, text


def _body(call: _Call, endpoint: str, seen: set[str]) -> bytes:
    if call.custom_id in seen:
        raise RequestError("An earlier line has the same.", "custom_id")
    seen.add(call.custom_id)
    if call.url != endpoint:
        raise RequestError(f"It must be the batch's endpoint, {endpoint}.", "url")
    if call.body.get("stream"):
        raise RequestError("A batch can't stream.", "body.stream")
    return msgspec.json.encode(call.body)
