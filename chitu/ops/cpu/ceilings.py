"""What the kernels' threads could do at best: see csrc/kernels/ceilings.h."""

from time import perf_counter

import torch

from chitu.ops.cpu.builds import Native, native_dtype
from chitu.ops.memory import untouched_zeros

STREAMS = (1, 2, 4, 8)  # which is fastest depends on the processor
STEPS = 500_000


class Ceilings:
    def __init__(self, native: Native, pool: Native, size: int) -> None:
        """`size` is the bytes to read, which should be well over the largest cache."""
        self._native, self._pool = native, pool
        self._memory = untouched_zeros((size,), torch.uint8).fill_(1)

    def read_rate(self) -> float:
        """In bytes a second."""
        times = []
        for streams in STREAMS:
            began = perf_counter()
            self._pool.read_memory(1, self._memory.data_ptr(), len(self._memory), streams)
            times.append(perf_counter() - began)
        return len(self._memory) / min(times)

    def arithmetic_rate(self, operand: torch.dtype) -> float:
        """Multiplications and additions a second."""
        began = perf_counter()
        done: int = self._pool.multiply_in_registers(native_dtype(self._native, operand), STEPS)
        return done / (perf_counter() - began)
