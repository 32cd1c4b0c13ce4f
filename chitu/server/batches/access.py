"""What one caller may see of the storage folder, and do to it. Routes have no other way in."""

from collections.abc import Iterable
from typing import BinaryIO

from chitu.config.schema import ServeConfig
from chitu.server.auth import owner_of
from chitu.server.batches.records import Batch, File, Job, Lifetime, Problems, new_id
from chitu.server.batches.storage import Storage


class Access:
    """Its own records, and those of format 1: who made these is not known, but ids are secret."""

    def __init__(self, storage: Storage, owner: str, config: ServeConfig) -> None:
        self._storage = storage
        self._owner = owner
        self._reached = [storage.of(owner), storage.unowned]
        keys = config.api_keys
        lists_unowned = len(keys) <= 1 or owner == owner_of(keys[0].key)
        self._listed = self._reached if lists_unowned else self._reached[:1]

    def add_file(
        self, name: str, purpose: str, data: Iterable[bytes], lifetime: Lifetime | None
    ) -> File:
        with self._storage.explaining():
            own = self._storage.prepare(self._owner)
            return own.add_file(new_id("file-"), name, purpose, data, lifetime)

    def file_ids(self) -> list[str]:
        with self._storage.explaining():
            return sorted(id_ for space in self._listed for id_ in space.files.ids())

    def file(self, id_: str) -> File | None:
        with self._storage.explaining():
            return next(filter(None, (space.file(id_) for space in self._reached)), None)

    def open_file(self, id_: str) -> BinaryIO | None:
        with self._storage.explaining():
            return next(filter(None, (space.open_file(id_) for space in self._reached)), None)

    def remove_file(self, id_: str) -> None:
        with self._storage.explaining():
            for space in self._reached:
                if space.file(id_):
                    space.files.remove(id_)

    def add_job(self, job: Job, lines: BinaryIO) -> None:
        with self._storage.explaining():
            self._storage.prepare(self._owner).add_job(job, lines)

    def batch_ids(self) -> list[str]:
        with self._storage.explaining():
            return sorted(id_ for space in self._listed for id_ in space.batch_ids())

    def batch(self, id_: str) -> Batch | None:
        with self._storage.explaining():
            batch = next(filter(None, (space.batch(id_) for space in self._reached)), None)
        if batch and not batch.has_ended and (cause := self._storage.pauses.cause(id_)):
            batch.errors = Problems([cause])
        return batch

    def cancel(self, id_: str) -> None:
        with self._storage.explaining():
            for space in self._reached:
                if space.jobs.get(id_):
                    space.cancel(id_)
