"""Records on disk that appear, change and go in one rename, so that no reader needs a lock."""

import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from chitu.frontend.errors import UnavailableError

Record = TypeVar("Record")

_RECORD = "record.json"
_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")  # so an id from a request can't name another path
_LITTER_SECONDS = 86400


class StorageError(UnavailableError):
    """The storage folder can't be used."""


class RecordStore(Generic[Record]):
    """A folder for each id, which holds its record and any data."""

    def __init__(self, path: Path, kind: type[Record]) -> None:
        self._path = path
        self._drafts = path / ".drafts"
        self._kind = kind

    def folder(self, id_: str) -> Path:
        return self._path / id_

    def ids(self) -> list[str]:
        """The oldest first."""
        try:
            return sorted(path.name for path in self._path.iterdir() if _ID.fullmatch(path.name))
        except FileNotFoundError:
            return []

    def get(self, id_: str) -> Record | None:
        if not _ID.fullmatch(id_):
            return None
        try:
            return msgspec.json.decode((self.folder(id_) / _RECORD).read_bytes(), type=self._kind)
        except FileNotFoundError:
            return None
        except ValueError as error:  # its path would name its owner
            raise StorageError(
                f"The record of {id_} is damaged ({error}). "
                "Remove the folder with that name from under serve.storage_dir."
            ) from None

    @contextmanager
    def draft(self) -> Generator[Path, None, None]:
        """A folder that no reader sees. It is removed unless it is published."""
        for each in (self._path, self._drafts):
            each.mkdir(mode=0o700, exist_ok=True)
        for each in self._drafts.iterdir():  # what killed servers left behind
            with suppress(FileNotFoundError):
                if time.time() - each.stat().st_mtime > _LITTER_SECONDS:
                    shutil.rmtree(each)
        folder = Path(tempfile.mkdtemp(dir=self._drafts))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, id_: str, record: Record) -> None:
        (draft / _RECORD).write_bytes(msgspec.json.encode(record))
        for path in (*draft.iterdir(), draft):
            _sync(path)
        draft.rename(self.folder(id_))
        _sync(self._path)

    def update(self, id_: str, record: Record) -> None:
        write_atomically(self.folder(id_) / _RECORD, [msgspec.json.encode(record)])

    def remove(self, id_: str) -> None:
        """Needs no room on the disk, since this is how room is made."""
        folder = self.folder(id_)
        with suppress(OSError):  # among the drafts, what a crash leaves is swept away
            folder = folder.rename(self._drafts / secrets.token_hex(8))
        (folder / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


def write_atomically(path: Path, data: Iterable[bytes]) -> None:
    descriptor, name = tempfile.mkstemp(prefix=f".{path.name}-", dir=path.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(data)
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Without it, a rename can reach the disk before the data does."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
