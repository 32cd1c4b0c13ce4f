"""The files and batches of one owner. Every method blocks, and may raise OSError.

files/ID/       record.json, data
jobs/ID/        an unfinished batch: record.json, input, journal, and perhaps cancel
batches/ID/     a finished batch: record.json
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from chitu.server.batches.records import Batch, File, Job, Lifetime, now
from chitu.server.batches.shelf import RecordStore


class Namespace:
    def __init__(self, path: Path, owner: str | None) -> None:
        self.owner = owner
        self.files = RecordStore(path / "files", File)
        self.jobs = RecordStore(path / "jobs", Job)
        self._batches = RecordStore(path / "batches", Batch)

    def add_file(
        self, id_: str, name: str, purpose: str, data: Iterable[bytes], lifetime: Lifetime | None
    ) -> File:
        with self.files.draft() as draft:
            with (draft / "data").open("wb") as target:
                size = sum(map(target.write, data))
            created = now()
            file = File(
                id=id_,
                filename=name,
                purpose=purpose,
                bytes=size,
                created_at=created,
                expires_at=created + lifetime.seconds if lifetime else None,
            )
            self.files.publish(draft, id_, file)
        return file

    def file(self, id_: str) -> File | None:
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

    def add_job(self, job: Job, lines: BinaryIO) -> None:
        """The job gets a copy of its input, so that the client may delete the file."""
        with self.jobs.draft() as draft:
            with (draft / "input").open("wb") as target:
                shutil.copyfileobj(lines, target)
            (draft / "journal").touch()
            self.jobs.publish(draft, job.batch.id, job)

    def finish_job(self, batch: Batch) -> None:
        """In two steps. After a crash between them, `is_finished` tells what is left to do."""
        with self._batches.draft() as draft:
            self._batches.publish(draft, batch.id, batch)
        self.jobs.remove(batch.id)

    def is_finished(self, id_: str) -> bool:
        return self._batches.get(id_) is not None

    def batch_ids(self) -> list[str]:
        return sorted({*self.jobs.ids(), *self._batches.ids()})

    def batch(self, id_: str) -> Batch | None:
        job = self.jobs.get(id_)  # first, or a batch that finishes now could be missed twice
        if (finished := self._batches.get(id_)) or job is None:
            return finished
        if cancelling_at := self.cancelling_at(id_):
            job.batch.status, job.batch.cancelling_at = "cancelling", cancelling_at
        return job.batch

    def cancel(self, id_: str) -> None:
        """Leaves a mark. Only the server that holds a job writes its record."""
        with suppress(FileExistsError, FileNotFoundError):
            (self.jobs.folder(id_) / "cancel").touch(exist_ok=False)

    def cancelling_at(self, id_: str) -> int | None:
        with suppress(FileNotFoundError):
            return int((self.jobs.folder(id_) / "cancel").stat().st_mtime)
        return None

    def is_called_off(self, batch: Batch) -> bool:
        return batch.expires_at <= now() or self.cancelling_at(batch.id) is not None
