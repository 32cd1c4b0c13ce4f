"""Loads the extension that is built from csrc/, and records calls to it for replay."""

import filecmp
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from chitu.errors import ChituError
from chitu.ops.device import untouched_zeros

Native = Any  # one instruction set's module, or anything that csrc/runtime/bindings.cpp binds


def supported_builds() -> list[str]:
    """Those that this processor runs, best first. Raises ImportError if nothing was compiled."""
    return list(load_build("generic").supported_builds())


def choose_build(wanted: str | None) -> str:
    """`wanted` may name a build, or a family of them: avx512 is the best of avx512*."""
    builds = supported_builds()
    for build in builds:
        if not wanted or wanted in (build, build.partition("_")[0]):
            return build
    families = dict.fromkeys(build.partition("_")[0] for build in builds)
    raise ChituError(f"CHITU_CPU_ISA={wanted}: this processor runs {', '.join(families)}")


@cache
def load_build(build: str) -> Native:
    """The installed one, unless CHITU_CPU_KERNELS names a folder of others."""
    name = f"chitu.ops.cpu._native_{build}"
    if folder := os.environ.get("CHITU_CPU_KERNELS"):
        if not (spec := PathFinder.find_spec(name, [folder])):
            raise ChituError(f"CHITU_CPU_KERNELS={folder} has no module _native_{build}")
    elif find_spec(name) or not (spec := PathFinder.find_spec(name, _installed_copies())):
        return import_module(name)
    assert spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


def _installed_copies() -> list[str]:
    """Inside a clone, its sources hide what `pip install .` made of them, which has the kernels.
    Those take bare addresses, so they suit only the code that was installed with them."""
    here = Path(__file__).parent
    sources = [file.name for file in here.glob("*.py")]
    copies = [str(Path(entry, "chitu/ops/cpu")) for entry in sys.path]
    return [copy for copy in copies if filecmp.cmpfiles(here, copy, sources)[0] == sources]


def native_dtype(native: Native, dtype: object) -> Native:
    """For a torch dtype, or the name of a code."""
    return native.DType[str(dtype).removeprefix("torch.")]


def native_rows(native: Native, x: Tensor | None) -> Native:
    if x is None:
        return native.Rows()
    assert x.dtype == torch.float32 and x.stride(1) == 1
    return native.Rows(data=x.data_ptr(), stride=x.stride(0), width=x.shape[1])


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class Recording:
    """The CPU's form of a CUDA graph: tapes of native calls, with work in Python between them."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self.arena, self.tape = _Arena(), native.Tape()
        self._earlier: list[tuple[Native, Callable[..., None], list[Tensor]]] = []

    @property
    def is_interrupted(self) -> bool:
        return bool(self._earlier)

    def interrupt(self, work: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self._earlier.append((self.tape, work, [self.arena.alias(x) for x in tensors]))
        self.tape = self._native.Tape()

    def replay(self, pool: Native, rows: int) -> None:
        for tape, work, tensors in self._earlier:
            pool.replay(tape, rows)
            work(*[x[:rows] for x in tensors])
        pool.replay(self.tape, rows)


class _Arena:
    """A recording's temporaries. A buffer is handed out again once its tensor and views die."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by address; keeps every recorded one valid
        self._idle: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        idle = self._idle[shape]
        with _disable_current_modes():
            if not idle:
                idle.append(untouched_zeros(shape, torch.float32))
                self._buffers[idle[0].data_ptr()] = idle[0]
            buffer = idle.pop()
            array = buffer.numpy()  # lives exactly as long as the storage made from it
            weakref.finalize(array, idle.append, buffer)
            return torch.from_numpy(array)

    def alias(self, x: Tensor) -> Tensor:
        """The same memory, without keeping it from being handed out again."""
        if (buffer := self._buffers.get(x.untyped_storage().data_ptr())) is None:
            return x
        with _disable_current_modes():
            whole = torch.from_numpy(buffer.numpy()).view(x.dtype)
            return whole.as_strided(x.shape, x.stride(), x.storage_offset())


class OnlyViews(TorchDispatchMode):
    """Rejects torch ops that compute: they would run during the recording and never again."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} can't be replayed: a forward pass may only call its ops")
        return func(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it imports it, which takes a second
