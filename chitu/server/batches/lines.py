"""A batch's JSON Lines files: the requests in its input, and the journal of their results."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, Literal, get_args

import msgspec

from chitu.frontend.errors import RequestError, checked
from chitu.protocol.messages import Task
from chitu.server.batches.storage import BatchError, new_id, write_atomically
from chitu.server.body import decode_fields

Endpoint = Literal[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
]
ENDPOINTS = get_args(Endpoint)
TASKS: dict[str, Task] = {"/v1/embeddings": "embed", "/v1/rerank": "score"}  # the others generate

MAX_LINES = 50_000

_CHUNK = 2**16  # characters
_ARRAY = re.compile(r"\[\s*(\{|\]?$)")
_SAVE_AS_UTF8 = "Save it as UTF-8."
_ONE_ON_EACH_LINE = "A batch takes JSON Lines, with one whole request on each line."

_FIRST_FIELD = re.compile(r'\{\s*"custom_id"\s*:\s*("(?:[^"\\]|\\.){0,1024}")')

_STRAY = re.compile("[\udc80-\udcff]")  # what surrogateescape makes of a stray byte
_SUBSTITUTE = "\x1a"  # valid nowhere in JSON, so its line stays unreadable


class InvalidFileError(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.batch_error = BatchError(code, message)


class LineResult(msgspec.Struct, array_like=True):
    line: int
    succeeded: bool
    json: msgspec.Raw  # as the output or error file will have it


@dataclass
class BatchLine:
    number: int  # as an editor counts
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    error: str | None = None  # why it can't be run

    def response_result(self, status: int, request_id: str, body: bytes) -> LineResult:
        response = {"status_code": status, "request_id": request_id, "body": msgspec.Raw(body)}
        return self._result(status == 200, response, None)

    def error_result(self, code: str, reason: str) -> LineResult:
        return self._result(False, None, BatchError(code, f"Line {self.number}: {reason}"))

    def _result(self, succeeded: bool, response: object, error: BatchError | None) -> LineResult:
        fields = {
            "id": new_id("batch_req_"),
            "custom_id": self.custom_id,
            "response": response,
            "error": error,
        }
        return LineResult(self.number, succeeded, msgspec.Raw(msgspec.json.encode(fields)))


class _RequestLine(msgspec.Struct):
    custom_id: str
    method: str
    url: str
    body: dict[str, Any]


def read_lines(path: Path, endpoints: Collection[str], max_bytes: int) -> Iterator[BatchLine]:
    seen: set[bytes] = set()
    for number, text, is_too_long in _numbered_lines(path, max_bytes):
        line = BatchLine(number)
        try:
            if is_too_long:
                line.custom_id = _leading_id(text)
                limit = f"{max_bytes:,} bytes (serve.max_body_bytes)"
                raise RequestError(f"It is over the limit of {limit}.")
            fields = decode_fields(text.encode())
            if isinstance(fields.get("custom_id"), str):
                line.custom_id = fields["custom_id"]  # so that any other error can be traced
            request = checked(fields, _RequestLine)
            line.url, line.body = request.url, _request_body(request, endpoints, seen)
        except RequestError as error:
            line.error = str(error)
        yield line


def count_requests(path: Path, max_bytes: int, limit: int = MAX_LINES) -> int:
    """Raises InvalidFileError if the file as a whole is not usable JSON Lines."""
    total = 0
    for total, (_, text, _) in enumerate(_numbered_lines(path, max_bytes), start=1):
        if total == 1:
            _check_start(text)
        if total > limit:
            message = f"The file has more than {limit:,} requests. Split it."
            raise InvalidFileError("too_many_tasks", message)
    if not total:
        raise InvalidFileError("empty_file", "The file has no requests.")
    return total


def _leading_id(start: str) -> str | None:
    """Of a line that is too long to decode, if it begins with its `custom_id`, as most do."""
    with suppress(ValueError):
        if match := _FIRST_FIELD.match(start):
            return msgspec.json.decode(match[1], type=str)
    return None


def _request_body(request: _RequestLine, endpoints: Collection[str], seen: set[bytes]) -> bytes:
    digest = hashlib.sha256(request.custom_id.encode()).digest()  # an id may be as long as its line
    if digest in seen:
        raise RequestError("An earlier line has the same.", "custom_id")
    seen.add(digest)
    if request.method.upper() != "POST":
        raise RequestError("It must be POST.", "method")
    if request.url not in endpoints:
        raise RequestError(f"In this batch it must be {' or '.join(endpoints)}.", "url")
    if request.body.get("stream"):
        raise RequestError("A batch can't stream.", "body.stream")
    return msgspec.json.encode(request.body)


def _numbered_lines(path: Path, max_bytes: int) -> Iterator[tuple[int, str, bool]]:
    """Yields (number, text, is_too_long) for each non-blank line. A long one is truncated."""
    number = 1
    with path.open(encoding="utf-8-sig") as file:
        try:
            while text := file.readline(max_bytes + 1):
                is_too_long = len(text.removesuffix("\n").encode()) > max_bytes
                if is_too_long:
                    text, rest = text[:_CHUNK], text[-1]
                    while rest and not rest.endswith("\n"):
                        rest = file.readline(_CHUNK)
                text = text.lstrip("\ufeff").strip()  # joined files have a BOM in the middle
                if text or is_too_long:
                    yield number, text, is_too_long
                number += 1
        except UnicodeDecodeError as error:  # it comes from a block that was read ahead
            number += len(error.object[: error.start + 1].splitlines()) - 1
            message = f"The file is not UTF-8: line {number} has the byte "
            message += f"{error.object[error.start]:#x}. {_SAVE_AS_UTF8}"
            raise InvalidFileError("invalid_encoding", message) from None


def _check_start(text: str) -> None:
    if "\0" in text[:2]:  # zeros are valid UTF-8, so decoding lets them through
        message = (
            f"The file is not UTF-8: it starts with zero bytes, as UTF-16 does. {_SAVE_AS_UTF8}"
        )
        raise InvalidFileError("invalid_encoding", message)
    if _ARRAY.match(text):
        fix = "Convert it with `jq -c '.[]'`, or write it with `lines=True` in pandas."
        message = f"The file is a JSON array. {_ONE_ON_EACH_LINE} {fix}"
        raise InvalidFileError("invalid_json_line", message)
    if text == "{":
        fix = "Convert it with `jq -c .`, or write it with no indent."
        message = (
            f"The file's first request is spread over several lines. {_ONE_ON_EACH_LINE} {fix}"
        )
        raise InvalidFileError("invalid_json_line", message)


class Journal:
    """An append-only log of a batch's results, in the order in which its lines finished.

    A line is done once its entry is complete. An entry that a crash cut short is dropped.
    A result stays in memory until it has been synced, so a failed write can be tried again.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.succeeded = self.failed = 0
        self._file = file
        self._spans: dict[int, tuple[int, int]] = {}  # of each line's entry: its size and offset
        self._synced = 0  # bytes of the file
        self._unsynced = bytearray()  # what follows them
        self._written = 0  # bytes of that
        for entry in file:
            if not entry.endswith(b"\n"):
                break
            try:
                self._index(msgspec.json.decode(entry, type=LineResult), len(entry))
            except ValueError:
                break
            self._synced += len(entry)
        file.truncate(self._synced)

    def __contains__(self, line: int) -> bool:
        return line in self._spans

    def __getitem__(self, line: int) -> LineResult:
        self.flush()
        return msgspec.json.decode(
            os.pread(self._file.fileno(), *self._spans[line]), type=LineResult
        )

    @property
    def has_unsynced(self) -> bool:
        """Whether closing it now could lose any."""
        return bool(self._unsynced)

    def add(self, result: LineResult) -> None:
        """Can't fail, as it leaves the writing to `flush` and `sync`."""
        entry = msgspec.json.encode(result) + b"\n"
        self._index(result, len(entry))
        self._unsynced += entry

    def flush(self) -> None:
        """Not through the file's buffer, whose content is unknown after a failed write."""
        while rest := self._unsynced[self._written :]:
            self._written += os.pwrite(self._file.fileno(), rest, self._synced + self._written)

    def sync(self) -> None:
        self.flush()
        self._written = 0  # if fsync fails, as on NFS with a full disk, the kernel drops the data
        os.fsync(self._file.fileno())
        self._synced += len(self._unsynced)
        self._unsynced.clear()

    def close(self) -> None:
        """Releases the lock."""
        self._file.close()

    def _index(self, result: LineResult, size: int) -> None:
        self._spans[result.line] = size, self._synced + len(self._unsynced)
        self.succeeded += result.succeeded
        self.failed += not result.succeeded


def lock_journal(path: Path) -> Journal | None:
    """None if someone else has the journal. The kernel drops the lock of a server that dies."""
    with ExitStack() as cleanup:
        try:
            file = cleanup.enter_context(path.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            return None
        journal = Journal(file)
        cleanup.pop_all()
    return journal


def migrate_input(path: Path, journal: Journal) -> None:
    """Rewrites the input of a format 1 job as UTF-8, once. Every line keeps its number.

    Format 1 accepted UTF-16 and invalid bytes, and its unfinished batches must still finish.
    """
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # as format 1 read it
    stray = False
    if encoding.startswith("utf-8"):
        number = 1
        for chunk in _read_chunks(path, encoding):
            if _STRAY.search(chunk):
                stray = True
                if number not in journal and journal.failed < MAX_LINES:
                    journal.add(BatchLine(number).error_result("invalid_line", "It is not UTF-8."))
            number += chunk.endswith("\n")
        if not stray:
            return
        journal.sync()  # first, since the new input no longer tells what was wrong
    chunks = chain(
        "\ufeff", _read_chunks(path, encoding)
    )  # so that it is never taken for UTF-16 again
    write_atomically(path, (_STRAY.sub(_SUBSTITUTE, chunk).encode() for chunk in chunks))


def _read_chunks(path: Path, encoding: str) -> Iterator[str]:
    """Lines, or parts of long ones."""
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with path.open(encoding=encoding, errors=errors) as file:
        while chunk := file.readline(2**16):
            yield chunk
