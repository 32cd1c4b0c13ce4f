"""The output of `chitu run-batch`. It is also the record of how far a run has got."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from chitu.errors import ChituError
from chitu.server.batches.journal import Result
from chitu.server.batches.lines import Line

_START = b'{"id":"batch_req_'


class _Response(msgspec.Struct):
    status_code: int


class _Entry(msgspec.Struct):
    id: str
    response: _Response | None


def result_id(line: Line, model: str) -> str:
    """A digest of the request, so that an answer is never taken for that of an edited one."""
    about = [model, line.custom_id, line.url, line.number if line.fault else line.body]
    return f"batch_req_{hashlib.sha256(msgspec.msgpack.encode(about)).hexdigest()[:32]}"


class OutputFile:
    """Results are appended as they come. Only one process at a time may have it open."""

    def __init__(self, path: Path, ids: Collection[str]) -> None:
        """Keeps the answers to these ids. Failures are tried again, and all else is refused."""
        if path.exists() and not path.is_file():
            raise ChituError(f"{path} must be a regular file, so that a run can be resumed")
        self._path, self._file = path, path.open("a+b")
        self._offsets: dict[str, int] = {}  # of each one's latest result
        self.answered: set[str] = set()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ChituError(f"another run is writing {path}") from None
        self._file.seek(end := 0)
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _START.startswith(text[: len(_START)]):
                self._file.truncate(end)  # the last run was stopped as it wrote this
                break
            if not self._keep(text, end, ids):
                raise ChituError(
                    f"line {number} of {path} is no answer of this model to a request in this "
                    "input. Choose another output file, or remove this one"
                )
            end += len(text)

    def add(self, id_: str, result: Result) -> None:
        fields = msgspec.json.decode(result.json, type=dict[str, msgspec.Raw])
        self._offsets[id_] = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode({**fields, "id": id_}) + b"\n")
        self._file.flush()
        if result.succeeded:
            self.answered.add(id_)

    def sort(self, ids: Iterable[str]) -> None:
        """Leaves one line for each, in this order. The file is replaced whole or not at all."""
        path = self._path.resolve()
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
            with (draft := Path(scratch) / "sorted").open("wb") as file:
                for id_ in ids:
                    self._file.seek(self._offsets[id_])
                    file.write(self._file.readline())
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, draft)
            draft.replace(path)

    def close(self) -> None:
        self._file.close()

    def _keep(self, text: bytes, offset: int, ids: Collection[str]) -> bool:
        """False if dropping this line would lose something."""
        try:
            entry = msgspec.json.decode(text, type=_Entry)
        except ValueError:
            return not text.strip()
        if not (entry.response and entry.response.status_code == 200):
            return text.startswith(_START)
        self._offsets[entry.id] = offset
        self.answered.add(entry.id)
        return entry.id in ids and text.endswith(b"\n")
