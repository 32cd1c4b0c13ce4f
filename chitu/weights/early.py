"""Packs bfloat16 weights while torch is imported, so it must not import torch.

No model exists yet. So it guesses that each matrix of a safetensors file will be held whole and
compressed, as the CPU kernels hold most. The loader takes over those that are, and frees the rest.
"""

import ctypes
import mmap
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from math import prod
from pathlib import Path
from typing import NamedTuple, TypeVar

from chitu.checkpoint.base import Extent, identity_of
from chitu.checkpoint.hf import open_safetensors
from chitu.ops.cpu.builds import CHUNK, PANEL, Native, chosen_build, load_build
from chitu.utils.machine import give_back, lower_thread_priority, prefer_huge_pages

K = TypeVar("K")


class _FileMatrix(ctypes.Structure):  # as in csrc/formats/matrix.h, like the next
    _fields_ = tuple((n, ctypes.c_int64) for n in ("file", "start", "rows", "inputs", "at", "done"))


class _Progress(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("stopped", "next", "spill_at"))


class Begun(NamedTuple):
    panels: memoryview  # of the whole matrix
    rows: int  # that are packed: all of them, or whole panels


class EarlyWeights:
    """One thread calls `pack`. Another calls `stop`, and then `take`."""

    def __init__(self) -> None:
        self._progress, self._packing = _Progress(), threading.Lock()
        self._memory: mmap.mmap | None = None  # the matrices' panels, and then their spill
        self._begun: dict[Extent, tuple[_FileMatrix, int]] = {}  # with the bytes of their panels
        self._files: list[Path] = []
        self._identity: object = None  # of the files, before any was opened
        self.size = 0  # bytes of memory that it has filled

    def pack(self, files: Sequence[Path], limit: int, threads: int) -> None:
        """Until it is stopped, or would fill over `limit` bytes. A file's fault is raised."""
        with self._packing, ExitStack() as opened:
            if self._progress.stopped:
                return
            native = load_build(chosen_build())
            self._files, self._identity = list(files), identity_of(list(files))
            if not (native.expands_quickly and (found := self._matrices(limit))):
                return
            paths = {extent.path for extent in found}
            descriptors = {path: opened.enter_context(path.open("rb")).fileno() for path in paths}
            matrices, end = (_FileMatrix * len(found))(), 0
            for i, (extent, (rows, inputs)) in enumerate(found.items()):
                matrices[i] = _FileMatrix(descriptors[extent.path], extent.start, rows, inputs, end)
                size = _panel_bytes(native, rows, inputs)
                self._begun[extent], end = (matrices[i], size), end + size + -size % 64
            self._progress.spill_at = end
            self._memory = mmap.mmap(-1, end + end // 2, flags=mmap.MAP_PRIVATE)
            prefer_huge_pages(self._memory, 0, len(self._memory))

            shared = (matrices, ctypes.c_char.from_buffer(self._memory), self._progress)
            arguments = (len(found), *map(ctypes.addressof, shared))
            # The imports come first, where cores are few.
            with ThreadPoolExecutor(threads, initializer=lower_thread_priority) as pool:
                runs = [pool.submit(native.compress_from_files, *arguments) for _ in range(threads)]
            for run in runs:
                run.result()
            self.size = sum(_panel_bytes(native, each.done, each.inputs) for each in matrices)
            self.size += self._progress.spill_at - end

    def stop(self) -> None:
        self._progress.stopped = 1
        with self._packing:
            pass

    def take(self, wanted: Mapping[K, tuple[Extent | None, tuple[int, int]]]) -> dict[K, Begun]:
        """Gives those that it has of these extents and shapes, and frees all the others."""
        begun, memory, taken = self._begun, self._memory, {}
        self._begun, self._memory = {}, None
        if memory is None or not self._files_are_unchanged():
            return {}
        for key, (extent, shape) in wanted.items():
            if extent in begun and (begun[extent][0].rows, begun[extent][0].inputs) == shape:
                matrix, size = begun.pop(extent)
                taken[key] = Begun(memoryview(memory)[matrix.at :][:size], matrix.done)
        for matrix, size in begun.values():
            give_back(memory, matrix.at, size)
        return taken

    def _files_are_unchanged(self) -> bool:
        """A later save of a model has the same extents."""
        with suppress(OSError):
            return identity_of(self._files) == self._identity
        return False

    def _matrices(self, limit: int) -> dict[Extent, tuple[int, ...]]:
        """The shapes of the first ones, as far as they fit."""
        found: dict[Extent, tuple[int, ...]] = {}
        for path in (file for file in self._files if file.suffix == ".safetensors"):
            before = limit
            for raw in open_safetensors(path)[0].values():
                if raw.dtype == "BF16" and len(raw.shape) == 2 and min(raw.shape) >= PANEL:
                    if (limit := limit - 2 * prod(raw.shape)) < 0:
                        return found
                    assert raw.extent
                    found[raw.extent] = raw.shape
            # If this file is mostly in other formats, more headers would only delay the imports.
            if self._progress.stopped or before - limit < path.stat().st_size / 2:
                break
        return found


def _panel_bytes(native: Native, rows: int, inputs: int) -> int:
    return -(-rows // PANEL) * int(native.compressed_bytes(inputs + -inputs % CHUNK))
