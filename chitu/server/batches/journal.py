"""The results of a batch's lines, in the order in which they finished."""

import fcntl
import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import msgspec


class Result(msgspec.Struct, array_like=True):
    line: int
    succeeded: bool
    json: msgspec.Raw  # as the output or error file will have it


class Journal:
    """A line is done once it is here in full. What a crash cut short is dropped, and runs again.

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
                self._index(msgspec.json.decode(entry, type=Result), len(entry))
            except ValueError:
                break
            self._synced += len(entry)
        file.truncate(self._synced)

    def __contains__(self, line: int) -> bool:
        return line in self._spans

    def __getitem__(self, line: int) -> Result:
        self.flush()
        return msgspec.json.decode(os.pread(self._file.fileno(), *self._spans[line]), type=Result)

    @property
    def holds_results(self) -> bool:
        """Whether closing it now could lose any."""
        return bool(self._unsynced)

    def add(self, result: Result) -> None:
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
        """Gives up the claim."""
        self._file.close()

    def _index(self, result: Result, size: int) -> None:
        self._spans[result.line] = size, self._synced + len(self._unsynced)
        self.succeeded += result.succeeded
        self.failed += not result.succeeded


def claim(path: Path) -> Journal | None:
    """None if someone else has the journal. The kernel drops the lock of a server that dies."""
    with ExitStack() as unless_claimed:
        try:
            file = unless_claimed.enter_context(path.open("r+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            return None
        journal = Journal(file)
        unless_claimed.pop_all()
    return journal
