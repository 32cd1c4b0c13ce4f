"""Keeps quant=int4's matrices in the user's cache folder, so that each is searched for only once.

A checkpoint has a folder, with a safetensors file for each whole matrix and one for the importance
of all inputs. So every layout shares the files, and a start that was interrupted is resumed. A file
appears whole or not at all, and has a checksum. Whatever is missing or damaged is made again.
"""

import fcntl
import hashlib
import json
import logging
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from chitu.checkpoint.base import Checkpoint, identity_of
from chitu.checkpoint.hf import open_safetensors
from chitu.config.schema import ModelConfig
from chitu.errors import ChituError
from chitu.ops.reference import PlainMatrix
from chitu.utils.progress import progress
from chitu.weights.int4 import Target
from chitu.weights.source import Source
from chitu.weights.tensors import Tensors, as_torch

log = logging.getLogger(__name__)

VERSION = 1  # of the files, and of the method and the text that made them
_IMPORTANCE = "importance"
_SPARE_BYTES = 256 << 20  # that are left free on the disk

Importance = Mapping[str, Tensor]  # by the name of a matrix


def cache_folder(checkpoint: Checkpoint, models: ModelConfig) -> Path:
    identity = [
        identity_of(checkpoint.weight_files()),
        [checkpoint.config(), models.type, models.tokenizer_path],
    ]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    name = re.sub(r"[^\w.-]", "_", Path(checkpoint.location).name)[:64].lstrip(".")
    parent = _cache_home() / "chitu" / f"int4-v{VERSION}"
    # The name is only for people: a preset and a path may lead to the same files.
    return min(parent.glob(f"*-{digest[:16]}"), default=parent / f"{name}-{digest[:16]}")


def searched(
    targets: Mapping[str, Target], folder: Path, measure: Callable[[], Importance], threads: int
) -> dict[str, Source]:
    """Each target's source, from the folder. `measure` is called only if something is missing.

    Where the folder can't be written, the same weights are searched for as they are read.
    """
    found: dict[str, Source] = {}
    importance: Importance = {}

    def missing() -> list[str]:
        return [name for name in targets if name not in found]

    def look_for(name: str) -> None:
        if source := _open_matrix(folder, name, targets[name]):
            found[name] = source

    def make(name: str) -> int:
        _write(folder, name, _parts(targets[name].fitted(importance[name])))
        look_for(name)
        return targets[name].size

    pool = ThreadPoolExecutor(threads)
    try:
        list(pool.map(look_for, targets))
        if missing():
            with _locked(folder):
                list(pool.map(look_for, missing()))  # which the lock's last holder may have made
                if size := sum(targets[name].size for name in missing()):
                    _announce(folder, missing(), size)
                    if not (importance := _open_importance(folder)):
                        _write(folder, _IMPORTANCE, importance := measure())
                    began = time.perf_counter()
                    with progress("quantising", size) as advance:
                        for done in pool.map(make, missing()):
                            advance(done)
                    log.info("quantised in %.0f s", time.perf_counter() - began)
    except OSError as error:
        log.warning(
            "cannot keep the int4 weights in %s (%s), so every start will make them again. "
            "XDG_CACHE_HOME can name another folder",
            folder,
            error,
        )
    finally:
        pool.shutdown(cancel_futures=True)
    if found:
        size = sum(targets[name].size for name in found)
        log.info("%.0f MB of int4 weights are kept in %s", size / 1e6, folder)
    if missing():
        importance = importance or _open_importance(folder) or measure()
    return found | {name: targets[name].fitted(importance[name]) for name in missing()}


def _cache_home() -> Path:
    named = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        return named if named.is_absolute() else Path.home() / ".cache"
    except RuntimeError:
        raise ChituError("quant=int4 needs a cache folder: set HOME or XDG_CACHE_HOME") from None


def _announce(folder: Path, names: list[str], size: int) -> None:
    if size + _SPARE_BYTES > (free := shutil.disk_usage(folder).free):
        raise OSError(f"they take {size / 1e6:.0f} MB, and the disk has {free / 1e6:.0f} MB free")
    if damaged := [name for name in names if _path(folder, name).exists()]:
        log.warning("%d cached files are damaged, such as %s", len(damaged), damaged[0])
    log.info("quantising %d matrices to int4, which later starts will find done", len(names))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Ranks and servers take turns. The system releases the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("waiting for another rank or server, which is quantising into %s", folder)
            fcntl.flock(lock, fcntl.LOCK_EX)
        for abandoned in folder.glob("*.partial"):
            abandoned.unlink(missing_ok=True)
        yield


def _parts(source: Source) -> dict[str, Tensor]:
    matrix = PlainMatrix(source.shape, source.encoding, None)
    for rows in source.pieces():
        matrix.write_rows(rows.start, source.read(rows))
    return {name: part for name, part in matrix.parts._asdict().items() if part is not None}


def _open_matrix(folder: Path, name: str, target: Target) -> Source | None:
    try:
        return Source.stored(target.floats.shape, target.encoding, _open(folder, name), "")
    except ChituError:
        return None


def _open_importance(folder: Path) -> Importance:
    try:
        return {name: t.read(...).clone() for name, t in _open(folder, _IMPORTANCE).stored.items()}
    except ChituError:
        return {}


def _open(folder: Path, name: str) -> Tensors:
    raw, metadata = open_safetensors(path := _path(folder, name))
    if metadata.get("crc32") != _checksum(name, {key: each.data() for key, each in raw.items()}):
        raise ChituError(f"{path} is damaged")
    return Tensors(as_torch(raw))


def _write(folder: Path, name: str, tensors: Mapping[str, Tensor]) -> None:
    """There is no fsync: the checksum tells if a crash has lost some of it."""
    checksum = _checksum(
        name, {key: tensor.view(torch.uint8).numpy().data for key, tensor in tensors.items()}
    )
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(save(dict(tensors), {"crc32": checksum}))
        partial.replace(_path(folder, name))
    finally:
        partial.unlink(missing_ok=True)


def _checksum(name: str, contents: Mapping[str, memoryview]) -> str:
    checksum = zlib.crc32(name.encode())
    for key in sorted(contents):
        checksum = zlib.crc32(contents[key], zlib.crc32(key.encode(), checksum))
    return str(checksum)


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"
