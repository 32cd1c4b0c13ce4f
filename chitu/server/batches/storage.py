"""The storage folder. Several servers may use it at once. Every method blocks.

FORMAT          the version of this layout
files/ID/       record.json, data
jobs/ID/        an unfinished batch: record.json, input, journal, and perhaps cancel
batches/ID/     a finished batch: record.json
"""

import shutil
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from chitu.server.batches.records import FORMAT, Batch, File, Job, Lifetime, now
from chitu.server.batches.shelf import Shelf, StorageError, write_atomically


class Storage:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.files = Shelf(root / "files", File)
        self.jobs = Shelf(root / "jobs", Job)
        self._batches = Shelf(root / "batches", Batch)

    def check_format(self) -> None:
        with self._explaining(), suppress(FileNotFoundError):
            found = (self._root / "FORMAT").read_text("ascii", "replace").strip()
            if found != str(FORMAT):
                raise StorageError(
                    f"{self._root} has storage format {found}, and this chitu knows only format "
                    f"{FORMAT}. Upgrade chitu, or set serve.storage_dir to another folder."
                )

    def add_file(
        self, id_: str, name: str, purpose: str, data: Iterable[bytes], lifetime: Lifetime | None
    ) -> File:
        with self._writing(), self.files.draft() as draft:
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
        with self._writing(), self.jobs.draft() as draft:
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
        with self._explaining(), suppress(FileExistsError, FileNotFoundError):
            (self.jobs.folder(id_) / "cancel").touch(exist_ok=False)

    def cancelling_at(self, id_: str) -> int | None:
        with suppress(FileNotFoundError):
            return int((self.jobs.folder(id_) / "cancel").stat().st_mtime)
        return None

    def is_called_off(self, batch: Batch) -> bool:
        return batch.expires_at <= now() or self.cancelling_at(batch.id) is not None

    @contextmanager
    def _writing(self) -> Generator[None, None, None]:
        with self._explaining():
            if not (self._root / "FORMAT").exists():
                self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_atomically(self._root / "FORMAT", b"%d\n" % FORMAT)
            yield

    @contextmanager
    def _explaining(self) -> Generator[None, None, None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Can't use {self._root} (serve.storage_dir): {error.strerror}."
            ) from None
