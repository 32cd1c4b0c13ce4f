"""The GPU ops, with torch.compile making the pointwise kernels from the reference's formulas."""

from collections.abc import Callable
from math import inf
from typing import Any

import torch
from torch import Tensor

from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.reference import ReferenceOps

FORMULAS = ReferenceOps()
VARIANTS = 64  # of one kernel: it is made anew for each width, and for one row or several


def _norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return FORMULAS.norm(x.float(), weight, eps).to(dtype)


def _add_norm(x: Tensor, residual: Tensor, scale: float, weight: Tensor, eps: float) -> Tensor:
    residual.copy_(residual.float() + scale * x.float())
    return _norm(residual, weight, eps, residual.dtype)


def _gate(both: Tensor, limit: float, dtype: torch.dtype) -> Tensor:
    gates, values = both.float().chunk(2, 1)
    return (torch.nn.functional.silu(gates.clamp(max=limit)) * values.clamp(-limit, limit)).to(
        dtype
    )


def _compiled(formula: Callable[..., Tensor], by_row: int) -> Callable[..., Tensor]:
    """Only the rows of its first `by_row` arguments vary: widths are built into the kernel."""
    kernel = torch.compile(formula, fullgraph=True, dynamic=False)

    def call(*arguments: Any) -> Tensor:
        if not len(arguments[0]):
            return formula(*arguments)
        rows = [each.detach() for each in arguments[:by_row]]  # the same memory, but not views
        for each in rows:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch._dynamo.config.patch(recompile_limit=VARIANTS):
            return kernel(*rows, *arguments[by_row:])

    return call


class CompiledOps(GpuOps):
    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self._norm, self._gate = _compiled(_norm, 1), _compiled(_gate, 1)
        self._add_norm = _compiled(_add_norm, 2)

    def gate(self, both: Tensor, limit: float = inf) -> Tensor:
        return self._gate(both, limit, self.dtype)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, eps, self.dtype)

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        return self._add_norm(x, residual, scale, weight, eps)
