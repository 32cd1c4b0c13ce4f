"""Pages of the prefix cache as files, and the runner's half of the connector that moves them.

    FOLDER/pages-1/MODEL/OWNER/KEY-GROUP-SHARD

MODEL is a digest of all that decides a page's bits, KEY is the page key, and SHARD tells apart the
ranks of a replica. A file is a header and then the page. Its time says how soon it is removed.
There is no index, so several ranks and servers can share a folder.
"""

import errno
import logging
import os
import shutil
import struct
import uuid
import zlib
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.device import Device, DeviceEvent
from chitu.protocol.step import DiskPage, KVTransfers, StepFuture, StepResult
from chitu.runner.kv_cache import KVCache
from chitu.utils.machine import drop_from_file_cache

log = logging.getLogger(__name__)

VERSION = 1
_HEADER = struct.Struct("<8sI")  # what it is, and a CRC-32 of its name and page
_MAGIC = b"chitukv%d" % VERSION
_SPARE_BYTES = 256 << 20  # that are left free on the disk
_KEPT_SHARE = 0.9  # of the limit, after the oldest files have been removed
_QUEUED_BYTES = 256 << 20  # of pages that wait to be written, and of those that have been read

Bytes = NDArray[np.uint8]


class PageFiles:
    """One rank's files. One thread at a time may write, while others read."""

    def __init__(self, folder: Path, model: str, shard: int, limit: int, writers: int) -> None:
        """`limit` is in bytes, for the whole folder. `writers` ranks share it."""
        self._root, self._shard = folder / f"pages-{VERSION}", shard
        self._folder, self._limit, self._writers = self._root / model, limit, writers
        self._room = 0  # bytes that it may write before it looks at the folder again
        try:
            self._make_folder()
        except OSError as error:
            raise ChituError(
                f"infer.prefix_cache_dir: can't use {error.filename} ({error.strerror})"
            ) from None

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))  # noqa: PTH110 (pathlib raises some errors)

    def read(self, name: str, page: Bytes) -> Bytes | None:
        """Fills `page`, and gives it. None if the file is missing, or damaged and so removed."""
        path = self._path(name)
        try:
            with path.open("rb") as file:
                header, count = file.read(_HEADER.size), file.readinto(page.data)
                drop_from_file_cache(file.fileno())  # we now hold it
            if count == len(page) and header == self._header(name, page):
                return page
            log.warning("%s is damaged, so its tokens are computed again", path)
            path.unlink()
        except FileNotFoundError:
            pass
        except OSError as error:
            log.warning(
                "can't read %s (%s), so its tokens are computed again", path, error.strerror
            )
        page[:] = 0  # a NaN would outlast attention's mask
        return None

    def write(self, name: str, page: Bytes, stamp: float) -> None:
        """Raises OSError. A file appears whole or not at all."""
        self._make_folder()  # the user may have deleted it
        if (size := _HEADER.size + len(page)) > self._room:
            self._room = self._make_room(size)
        self._room -= size
        path = self._path(name)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        unfinished = path.with_name(uuid.uuid4().hex)
        try:
            unfinished.touch(mode=0o600)
            with unfinished.open("wb") as file:
                file.writelines([self._header(name, page), page.data])
            os.utime(unfinished, (stamp, stamp))
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def touch(self, name: str, stamp: float) -> bool:
        """Whether the file is there. If so, it now counts as used at that time."""
        try:
            os.utime(self._path(name), (stamp, stamp))
        except OSError:
            return False
        return True

    def withdraw(self, owner: str) -> list[Path]:
        """Renames an owner's folders, of any model, which is quick. The caller removes them."""
        withdrawn = []
        for folder in list(self._root.glob(f"*/{owner}")):
            with suppress(FileNotFoundError):  # another rank has done it
                withdrawn.append(folder.rename(folder.with_name(uuid.uuid4().hex)))
        return withdrawn

    def _make_folder(self) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._root.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user", str(self._root))
        self._root.chmod(0o700)
        self._folder.mkdir(mode=0o700, exist_ok=True)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}-{self._shard}"

    def _header(self, name: str, page: Bytes) -> bytes:
        """With its whole name in the checksum, a page is not valid in another's place."""
        place = f"{self._folder.name}/{name}-{self._shard}".encode()
        return _HEADER.pack(_MAGIC, zlib.crc32(page.data, zlib.crc32(place)))

    def _make_room(self, size: int) -> int:
        """Removes the oldest pages of any model. Gives the bytes that this rank may write."""
        files = []
        for path in self._root.glob("*/*/*"):
            with suppress(FileNotFoundError):  # another rank has removed it
                files.append(((stat := path.stat()).st_mtime, stat.st_size, path))
        used = sum(length for _, length, _ in files)
        limit = min(self._limit, used + shutil.disk_usage(self._root).free - _SPARE_BYTES)
        if (needed := size * self._writers) > limit:
            raise OSError("there is no room for a page")
        for _, length, path in sorted(files):
            if used <= min(_KEPT_SHARE * limit, limit - needed):
                break
            path.unlink(missing_ok=True)
            used -= length
        # Other servers may be filling the folder too, so it looks again before long.
        return max(min(limit - used, round((1 - _KEPT_SHARE) * limit)) // self._writers, size)


@dataclass
class _Load:
    waiting: deque[DiskPage]
    reading: deque[tuple[DiskPage, Future[Bytes | None]]] = field(default_factory=deque)
    size: int = 0  # bytes that are in their pages


class DiskConnector:
    """A KVConnector. Threads read and write the files, so that steps go on meanwhile."""

    def __init__(self, device: Device, kv_cache: KVCache, files: PageFiles) -> None:
        self._device, self._pages, self._files = device, kv_cache.pages, files
        self._reader, self._writer = (
            ThreadPoolExecutor(2, "reader"),
            ThreadPoolExecutor(1, "writer"),
        )
        self._loads: dict[int, _Load] = {}  # by their numbers
        self._failed: set[int] = set()
        self._writing: dict[str, tuple[Future[None], int]] = {}  # with their sizes, by name
        self._warned = False

    def before_step(self, transfers: KVTransfers) -> None:
        """Pages are copied out first, since this very step may reuse them."""
        self._save(transfers.write)
        for owner in transfers.flush:
            self._flush(owner)
        for number in transfers.release:
            self._failed.discard(number)
            if load := self._loads.pop(number, None):
                wait([read for _, read in load.reading if not read.cancel()])  # before any reuse
        for number, load in self._loads.items():
            while load.reading and load.reading[0][1].done():
                (_, group, page, _), future = load.reading.popleft()
                if (data := future.result()) is None:
                    self._failed.add(number)
                    load.waiting.clear()
                else:
                    if self._device.is_async:
                        self._pages[group][page] = self._device.upload(data)
                    load.size += len(data)
        self._loads |= {key: _Load(deque(pages)) for key, pages in transfers.read.items()}

    def after_step(self, transfers: KVTransfers, future: StepFuture) -> StepFuture:
        self._read_ahead()  # only now, since the step may have copied from a new load's pages
        errors = dict.fromkeys(self._failed, "a file is missing or damaged")
        done = {
            number: load.size
            for number, load in self._loads.items()
            if not (load.waiting or load.reading or number in errors)
        }
        return _Reporting(future, done, errors)

    def _size(self, page: DiskPage) -> int:
        return self._pages[page.group].shape[1]

    def _flush(self, owner: str) -> None:
        names = [name for name in self._writing if name.startswith(owner)]
        writes = [self._writing.pop(name)[0] for name in names]
        wait([write for write in writes if not write.cancel()])  # at most one is under way
        try:
            for folder in self._files.withdraw(owner):
                self._writer.submit(shutil.rmtree, folder, ignore_errors=True)
        except OSError as error:
            log.warning("can't flush infer.prefix_cache_dir: %s", error)

    def _read_ahead(self) -> None:
        queued = sum(self._size(page) for load in self._loads.values() for page, _ in load.reading)
        for load in self._loads.values():
            while load.waiting and queued < _QUEUED_BYTES:
                size = self._size(page := load.waiting.popleft())
                own = self._pages[page.group][page.page]  # which no step uses until it is loaded
                into = np.empty(size, np.uint8) if self._device.is_async else own.numpy()
                load.reading.append((page, self._reader.submit(self._files.read, page.name, into)))
                queued += size

    def _save(self, pages: list[DiskPage]) -> None:
        """A page that the disk has no time for is left out. It comes again as memory evicts it."""
        self._writing = {name: each for name, each in self._writing.items() if not each[0].done()}
        queued = sum(size for _, size in self._writing.values())
        for page in pages:
            if page.name in self._writing or self._files.touch(page.name, page.stamp):
                continue
            if queued < _QUEUED_BYTES:
                copy = self._device.download(self._pages[page.group][page.page].clone())
                future = self._writer.submit(self._write, page, copy, self._device.record_event())
                self._writing[page.name], queued = (future, len(copy)), queued + len(copy)

    def _write(self, page: DiskPage, data: Tensor, copied: DeviceEvent) -> None:
        copied.synchronize()
        try:
            self._files.write(page.name, data.numpy(), page.stamp)
            self._warned = False
        except OSError as error:
            if not self._warned:
                log.warning("pages are not being kept in infer.prefix_cache_dir: %s", error)
            self._warned = True


@dataclass(frozen=True)
class _Reporting:
    step: StepFuture
    fetched: dict[int, int]
    errors: dict[int, str]

    def done(self) -> bool:
        return self.step.done()

    def result(self) -> StepResult:
        return replace(self.step.result(), fetched=self.fetched, fetch_errors=self.errors)
