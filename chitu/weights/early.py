"""Packs bfloat16 weights while torch is imported, so it must not import torch.

No model exists yet. So it guesses that each matrix of a safetensors file will be held whole and
compressed, as the CPU kernels hold most. The loader takes over those that are, and frees the rest.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import NamedTuple

from chitu.checkpoint.base import Extent
from chitu.checkpoint.hf import open_safetensors
from chitu.ops.cpu.builds import CHUNK, PANEL, Native, choose_build, load_build
from chitu.utils.machine import lower_thread_priority, prefer_huge_pages


class _FileMatrix(ctypes.Structure):  # as in csrc/formats/matrix.h, like the next
    _fields_ = tuple((n, ctypes.c_int64) for n in ("file", "start", "rows", "inputs", "at", "done"))


class _Progress(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("stopped", "next", "spill_at"))


class Begun(NamedTuple):
    panels: memoryview  # of the whole matrix
    rows: int  # that are packed: all of them, or whole panels


class EarlyWeights:
    """One thread calls `pack`. Another calls `stop`, and only then the rest."""

    def __init__(self) -> None:
        self._progress, self._packing = _Progress(), threading.Lock()
        self._memory: mmap.mmap | None = None  # the matrices' panels, and then their spill
        self._left: dict[Extent, tuple[_FileMatrix, int]] = {}  # with the bytes of their panels
        self.size = 0  # bytes of memory that it has filled

    def pack(self, files: Sequence[Path], limit: int, threads: int) -> None:
        """Until it is stopped, or would fill over `limit` bytes. A file's fault is raised."""
        with self._packing, ExitStack() as opened:
            if self._progress.stopped:
                return
            native = load_build(choose_build(os.environ.get("CHITU_CPU_ISA")))
            if not (native.expands_quickly and (found := _matrices(files, limit))):
                return
            descriptors = {path: opened.enter_context(path.open("rb")).fileno() for path in files}
            matrices, end = (_FileMatrix * len(found))(), 0
            for i, (extent, (rows, inputs)) in enumerate(found.items()):
                matrices[i] = _FileMatrix(descriptors[extent.path], extent.start, rows, inputs, end)
                size = _panel_bytes(native, rows, inputs)
                self._left[extent], end = (matrices[i], size), end + size + -size % 64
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

    def stop(self) -> None:
        self._progress.stopped = 1
        with self._packing:
            pass

    def take(self, extent: Extent | None, shape: tuple[int, int]) -> Begun | None:
        if extent not in self._left or self._memory is None:
            return None
        matrix, size = self._left[extent]
        if (matrix.rows, matrix.inputs) != shape:
            return None
        del self._left[extent]
        return Begun(memoryview(self._memory)[matrix.at :][:size], matrix.done)

    def release(self) -> None:
        """Frees those that were not taken."""
        for matrix, size in self._left.values():
            start = matrix.at + -matrix.at % mmap.PAGESIZE
            if self._memory and (pages := (matrix.at + size - start) // mmap.PAGESIZE) > 0:
                self._memory.madvise(mmap.MADV_DONTNEED, start, pages * mmap.PAGESIZE)
        self._left, self._memory = {}, None


def _matrices(files: Sequence[Path], limit: int) -> dict[Extent, tuple[int, ...]]:
    """The shapes of the first ones, as far as they fit."""
    found: dict[Extent, tuple[int, ...]] = {}
    for path in (file for file in files if file.suffix == ".safetensors"):
        for raw in open_safetensors(path)[0].values():
            if raw.dtype == "BF16" and len(raw.shape) == 2 and min(raw.shape) >= PANEL:
                if (limit := limit - 2 * prod(raw.shape)) < 0:
                    return found
                assert raw.extent
                found[raw.extent] = raw.shape
    return found


def _panel_bytes(native: Native, rows: int, inputs: int) -> int:
    return -(-rows // PANEL) * int(native.compressed_bytes(inputs + -inputs % CHUNK))
