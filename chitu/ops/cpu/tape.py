"""Records native calls once, to replay them without Python. The CPU's form of a CUDA graph."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from chitu.ops.cpu.builds import Native
from chitu.ops.memory import untouched_zeros


class Arena:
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
            loan = buffer.numpy()  # lives exactly as long as the storage made from it
            weakref.finalize(loan, idle.append, buffer)
            return torch.from_numpy(loan)

    def alias(self, x: Tensor) -> Tensor:
        """The same memory, without keeping it from being handed out again."""
        if (buffer := self._buffers.get(x.untyped_storage().data_ptr())) is None:
            return x
        with _disable_current_modes():
            whole = torch.from_numpy(buffer.numpy()).view(x.dtype)
            return whole.as_strided(x.shape, x.stride(), x.storage_offset())


class Recording:
    """Tapes of native calls, with work in Python between them."""

    def __init__(self, native: Native) -> None:
        self._native = native
        self.arena, self.tape = Arena(), native.Tape()
        self._earlier: list[tuple[Native, Callable[..., None], list[Tensor]]] = []

    def interrupt(self, work: Callable[..., None], tensors: Sequence[Tensor]) -> None:
        self._earlier.append((self.tape, work, [self.arena.alias(x) for x in tensors]))
        self.tape = self._native.Tape()

    def replay(self, pool: Native, rows: int) -> None:
        for tape, work, tensors in self._earlier:
            pool.replay(tape, rows)
            work(*[x[:rows] for x in tensors])
        pool.replay(self.tape, rows)


class OnlyViews(TorchDispatchMode):
    """Rejects torch ops that compute: they would run during the recording and never again."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} can't be replayed: a forward pass may only call its ops")
        return func(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it imports it, which takes a second
