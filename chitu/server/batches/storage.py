"""The storage folder and its records. Several servers may use it at once. Every method blocks.

    FORMAT                the version of this layout
    owners/OWNER/         the namespace of one API key, or of clients without a key
        files/ID/         record.json, data
        jobs/ID/          an unfinished batch: record.json, input, journal, and perhaps cancel
        batches/ID/       a finished batch: record.json

Format 1 had no owners, and kept files/, jobs/ and batches/ at the top, where they are still read.
A server of format 1 never looks in owners/, even in a request that began before FORMAT changed.
"""

import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from chitu.frontend.errors import UnavailableError

_FORMAT = 2  # raise it with any change that older code would misread

Record = TypeVar("Record")

_RECORD = "record.json"
_ID = re.compile(r"[a-z]+[-_][0-9a-f]{32}")  # so an id from a request can't name another path
_STALE_DRAFT_SECONDS = 86400

_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 1.0, 16.0

BatchStatus = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "completed",
    "failed",
    "expired",
    "cancelling",
    "cancelled",
]


class StorageError(UnavailableError):
    """The storage folder can't be used."""


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=1, le=10 * 365 * 86400)]
    anchor: Literal["created_at"] = "created_at"


class FileObject(Struct, kw_only=True, tag="file", tag_field="object"):
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None
    status: str = "processed"


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class BatchError(Struct):
    code: str
    message: str


class BatchErrors(Struct, tag="list", tag_field="object"):
    data: list[BatchError]


class BatchObject(Struct, kw_only=True, tag="batch", tag_field="object"):
    id: str
    model: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None
    created_at: int
    expires_at: int
    status: BatchStatus = "validating"
    request_counts: RequestCounts = field(default_factory=RequestCounts)
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    def advance(self, status: BatchStatus) -> None:
        if self.status != status:
            self.status = status
            setattr(self, f"{status}_at", now())


class BatchJob(Struct, kw_only=True):
    """An unfinished batch, with the fields that its client does not see."""

    batch: BatchObject
    checkpoint: str
    output_lifetime: ExpiresAfter | None
    # Of the output and the errors. Saved before the files are, so a second try replaces them.
    file_ids: tuple[str, str] | None = None


class RecordStore(Generic[Record]):
    """A folder for each id. Every change is one rename, so that readers need no lock."""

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
                if time.time() - each.stat().st_mtime > _STALE_DRAFT_SECONDS:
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
        """Works on a full disk, since this is how space is freed."""
        folder = self.folder(id_)
        with suppress(OSError):  # if a crash interrupts this, `draft` cleans up
            folder = folder.rename(self._drafts / secrets.token_hex(8))
        (folder / _RECORD).unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)


class StorageNamespace:
    """The files and batches of one owner. Its methods may raise OSError."""

    def __init__(self, path: Path, owner: str | None) -> None:
        self.owner = owner
        self.files = RecordStore(path / "files", FileObject)
        self.jobs = RecordStore(path / "jobs", BatchJob)
        self._batches = RecordStore(path / "batches", BatchObject)

    def add_file(
        self,
        id_: str,
        name: str,
        purpose: str,
        data: Iterable[bytes],
        lifetime: ExpiresAfter | None,
    ) -> FileObject:
        with self.files.draft() as draft:
            with (draft / "data").open("wb") as target:
                size = sum(map(target.write, data))
            created = now()
            file = FileObject(
                id=id_,
                filename=name,
                purpose=purpose,
                bytes=size,
                created_at=created,
                expires_at=created + lifetime.seconds if lifetime else None,
            )
            self.files.publish(draft, id_, file)
        return file

    def file(self, id_: str) -> FileObject | None:
        """A file that has expired is removed when it is next looked at."""
        file = self.files.get(id_)
        if file and file.expires_at and file.expires_at <= now():
            with suppress(OSError):  # a read-only folder can still be read
                self.files.remove(id_)
            return None
        return file

    def open_file(self, id_: str) -> BinaryIO | None:
        """The content stays readable even if the file is then deleted."""
        with suppress(FileNotFoundError):
            if self.file(id_):
                return (self.files.folder(id_) / "data").open("rb")
        return None

    def add_job(self, job: BatchJob, lines: BinaryIO) -> None:
        """The job gets a copy of its input, so that the client may delete the file."""
        with self.jobs.draft() as draft:
            with (draft / "input").open("wb") as target:
                shutil.copyfileobj(lines, target)
            (draft / "journal").touch()
            self.jobs.publish(draft, job.batch.id, job)

    def finish_job(self, batch: BatchObject) -> None:
        """In two steps. After a crash between them, `is_finished` tells what is left to do."""
        with self._batches.draft() as draft:
            self._batches.publish(draft, batch.id, batch)
        self.jobs.remove(batch.id)

    def is_finished(self, id_: str) -> bool:
        return self._batches.get(id_) is not None

    def batch_ids(self) -> list[str]:
        return sorted({*self.jobs.ids(), *self._batches.ids()})

    def batch(self, id_: str) -> BatchObject | None:
        job = self.jobs.get(id_)  # first, or a batch that finishes now could be missed twice
        if (finished := self._batches.get(id_)) or job is None:
            return finished
        if cancelling_at := self.cancelling_at(id_):
            job.batch.status, job.batch.cancelling_at = "cancelling", cancelling_at
        return job.batch

    def cancel(self, id_: str) -> None:
        """Creates a marker file, since only the server that runs a job writes its record."""
        with suppress(FileExistsError, FileNotFoundError):
            (self.jobs.folder(id_) / "cancel").touch(exist_ok=False)

    def cancelling_at(self, id_: str) -> int | None:
        with suppress(FileNotFoundError):
            return int((self.jobs.folder(id_) / "cancel").stat().st_mtime)
        return None

    def is_cancelled_or_expired(self, batch: BatchObject) -> bool:
        return batch.expires_at <= now() or self.cancelling_at(batch.id) is not None


class BatchStorage:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._owners = root / "owners"
        self.unowned = StorageNamespace(root, None)
        self.backoff = WriteBackoff()

    def of(self, owner: str) -> StorageNamespace:
        return StorageNamespace(self._owners / owner, owner)

    def namespaces(self) -> list[StorageNamespace]:
        folders = self._owners.iterdir() if self._owners.exists() else ()
        return [self.unowned, *(self.of(each.name) for each in folders if each.is_dir())]

    def check_format(self) -> int | None:
        """The folder's format, if it has been made."""
        with self.wrap_errors():
            try:
                found = (self._root / "FORMAT").read_bytes().strip()
            except FileNotFoundError:
                return None
        if found.isdigit() and 1 <= int(found) <= _FORMAT:
            return int(found)
        name = f"storage format {int(found)}" if found.isdigit() else "an unknown storage format"
        raise StorageError(
            f"{self._root} has {name}, and this chitu knows formats up to {_FORMAT}. "
            "Upgrade chitu, or set serve.storage_dir to another folder."
        )

    def prepare(self, owner: str) -> StorageNamespace:
        """Creates or upgrades the folder. Call it before writing a new record."""
        if self.check_format() != _FORMAT:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(self._root / "FORMAT", [b"%d\n" % _FORMAT])
        for each in (self._owners, self._owners / owner):
            each.mkdir(mode=0o700, exist_ok=True)
        return self.of(owner)

    @contextmanager
    def wrap_errors(self) -> Generator[None, None, None]:
        """Turns an OSError into a StorageError with no path, which may name an owner."""
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Can't use {self._root} (serve.storage_dir): {error.strerror}."
            ) from None


@dataclass(frozen=True)
class _Pause:
    cause: BatchError
    seconds: float
    until: float


class WriteBackoff:
    """The batches that are paused because the disk can't be written. So it is kept in memory."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Pause] = {}

    def extend(self, id_: str, error: OSError) -> None:
        """Begins a pause, or makes it twice as long as the last."""
        last = self._by_id.get(id_)
        seconds = min(2 * last.seconds, _MAX_PAUSE_SECONDS) if last else _FIRST_PAUSE_SECONDS
        message = (
            f"The batch is paused, as the server can't write to serve.storage_dir: "
            f"{error.strerror}. It goes on by itself once the folder can be written."
        )
        cause = BatchError("storage_unavailable", message)
        self._by_id[id_] = _Pause(cause, seconds, time.monotonic() + seconds)

    def end(self, id_: str) -> None:
        """If one pause ends there is room again, and the others only wait for their turn."""
        if id_ in self._by_id:
            self._by_id.clear()

    def cause(self, id_: str) -> BatchError | None:
        pause = self._by_id.get(id_)
        return pause.cause if pause else None

    def is_due(self, id_: str) -> bool:
        pause = self._by_id.get(id_)
        return pause is None or pause.until <= time.monotonic()


def now() -> int:
    return int(time.time())


def new_id(prefix: str) -> str:
    """Ids sort by age, so a listing reads only the records on its page."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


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
