"""RMS normalisation."""

from torch import Tensor

from chitu.ops.interface import Ops
from chitu.weights.parameters import Parameters


class RMSNorm:
    def __init__(self, ops: Ops, parameters: Parameters, width: int, eps: float) -> None:
        self.ops = ops
        self.weight = parameters.vector("weight", width)
        self.eps = eps

    def __call__(self, x: Tensor, add: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """The norm of x, after scale × add has been added to it in place."""
        if add is None:
            return self.ops.norm(x, self.weight.value, self.eps)
        return self.ops.add_norm(add, scale, x, self.weight.value, self.eps)
