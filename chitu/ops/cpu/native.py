"""Passes tensors to the native kernels, and records calls to them for replay."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from chitu.ops.cpu.builds import Native
from chitu.ops.device import untouched_zeros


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
