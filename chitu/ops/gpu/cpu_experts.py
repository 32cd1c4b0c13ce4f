"""Experts in host memory: a layer's tokens go to the CPU kernels, and their results come back."""

from collections.abc import Callable

import torch
from torch import Tensor

from chitu.ops.gpu.device import Gpu

_Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, ids and weights, all on the host


class CpuExperts:
    """All layers share one buffer. The device's queue orders their uses of it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._buffer = gpu, torch.empty(0, dtype=torch.int32)

    def __call__(self, experts: _Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        # A token is one row of 32-bit words, so that one copy carries all three.
        tokens = torch.cat([part.view(torch.int32) for part in (x.float(), ids, weights)], 1)
        if len(self._buffer) < tokens.numel() + x.numel():  # a graph keeps the old one alive
            self._buffer = self._gpu.host_buffer(tokens.numel() + x.numel())
        sent = self._buffer[: tokens.numel()].view(tokens.shape)
        results = self._buffer[tokens.numel() :][: x.numel()].view(torch.float32).view(x.shape)
        own = sent.split([x.shape[1], ids.shape[1], weights.shape[1]], 1)

        def work() -> None:
            inputs, chosen, shares = own
            floats = inputs.view(torch.float32), shares.view(torch.float32)
            results.copy_(experts(floats[0], chosen.contiguous(), floats[1]))

        sent.copy_(tokens, non_blocking=True)
        self._gpu.call_on_host(work)
        y = self._gpu.empty(x.shape, torch.float32)
        return y.copy_(results, non_blocking=True).to(x.dtype)
