"""Matrix products, and the feed-forward network made of three."""

from torch import Tensor

from chitu.ops.interface import Ops
from chitu.weights.parameters import MatrixParameter, Parameters


class Linear:
    """Projections of one input, computed together. Their outputs lie side by side."""

    def __init__(self, ops: Ops, *matrices: MatrixParameter) -> None:
        self.ops, self.matrices = ops, matrices
        self.widths = [matrix.shape[0] for matrix in matrices]

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, [matrix.value for matrix in self.matrices])


class GatedMLP:
    def __init__(
        self, ops: Ops, gate: MatrixParameter, up: MatrixParameter, down: MatrixParameter
    ) -> None:
        self.ops, self.matrices = ops, (gate, up, down)
        self.working_width = 2 * up.shape[0]

    def __call__(self, x: Tensor, wanted: Tensor | None) -> Tensor:
        gate, up, down = (matrix.value for matrix in self.matrices)
        return self.ops.linear(self.ops.linear(x, [gate, up], gated=True), [down])


def gated_mlp(
    ops: Ops,
    parameters: Parameters,
    hidden: int,
    width: int,
    *,
    bias: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> GatedMLP:
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    named = zip(names, shapes, strict=True)
    return GatedMLP(ops, *(parameters.matrix(name, *shape, bias=bias) for name, shape in named))
