"""Records native calls once, to replay them without Python. The CPU's form of a CUDA graph."""

import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from chitu.ops.memory import untouched_zeros


class Arena:
    """A recording's temporaries. A buffer is handed out again once its tensor and views die."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []  # keeps every recorded address valid
        self._idle: defaultdict[tuple[int, ...], list[Tensor]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        idle = self._idle[shape]
        with _disable_current_modes():
            if not idle:
                self._buffers.append(untouched_zeros(shape, torch.float32))
                idle.append(self._buffers[-1])
            buffer = idle.pop()
            loan = buffer.numpy()  # lives exactly as long as the storage made from it
            weakref.finalize(loan, idle.append, buffer)
            return torch.from_numpy(loan)


class OnlyViews(TorchDispatchMode):
    """Rejects torch ops that compute: they would run during the recording and never again."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            raise RuntimeError(f"{func} can't be replayed: a forward pass may only call its ops")
        return func(*args, **(kwargs or {}))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it imports it, which takes a second
