"""This machine's limits: how fast the kernels' threads read memory, and multiply in registers."""

import time

import torch

from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.device import untouched_zeros


class Ceilings:
    """What the kernels' threads could do at best."""

    STREAMS = (1, 2, 4, 8)  # which is fastest depends on the processor
    STEPS = 500_000

    def __init__(self, ops: CpuOps, size: int) -> None:
        """`size` is the bytes to read, which should be well over the largest cache."""
        self._ops, self._memory = ops, untouched_zeros((size,), torch.uint8).fill_(1)

    def read_rate(self) -> float:
        """In bytes a second."""
        times = []
        for streams in self.STREAMS:
            began = time.perf_counter()
            self._ops.read_memory(self._memory, streams)
            times.append(time.perf_counter() - began)
        return len(self._memory) / min(times)

    def arithmetic_rate(self, operand: torch.dtype) -> float:
        """Multiplications and additions a second."""
        began = time.perf_counter()
        operations = self._ops.multiply_in_registers(operand, self.STEPS)
        return operations / (time.perf_counter() - began)
