"""The results of a batch's lines, in the order in which they finished."""

import fcntl
import os
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import msgspec


class Result(msgspec.Struct, array_like=True):
    line: int
    succeeded: bool
    json: msgspec.Raw  # as the output or error file will have it


class Journal:
    """A line is done once it is here in full. What a crash cut short is dropped, and runs again."""

    def __init__(self, file: BinaryIO) -> None:
        self.succeeded = self.failed = 0
        self._file = file
        self._offsets: dict[int, int] = {}
        self._end = 0
        for entry in file:
            if not entry.endswith(b"\n"):
                break
            try:
                self._index(msgspec.json.decode(entry, type=Result), len(entry))
            except ValueError:
                break
        file.truncate(self._end)

    def __contains__(self, line: int) -> bool:
        return line in self._offsets

    def __getitem__(self, line: int) -> Result:
        self._file.seek(self._offsets[line])
        return msgspec.json.decode(self._file.readline(), type=Result)

    def add(self, result: Result) -> None:
        entry = msgspec.json.encode(result) + b"\n"
        self._file.seek(self._end)
        self._file.write(entry)
        self._file.flush()
        self._index(result, len(entry))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def _index(self, result: Result, size: int) -> None:
        self._offsets[result.line] = self._end
        self._end += size
        self.succeeded += result.succeeded
        self.failed += not result.succeeded


@contextmanager
def claim(path: Path) -> Generator[Journal | None, None, None]:
    """None if someone else has the journal. The kernel drops the lock of a server that dies."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            journal = None
        else:
            journal = Journal(file)
        yield journal
