"""Matrix products, and the feed-forward network made of two."""

from collections.abc import Mapping

from torch import Tensor

from chitu.ops.interface import Ops
from chitu.weights.parameters import Parameters


class Linear:
    """One product for several of a checkpoint's projections, whose outputs lie side by side.

    A gated one has two projections, and gives silu(first) * second.
    """

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        def named(tensor: str) -> dict[str, int]:
            return {f"{projection}.{tensor}": width for projection, width in outputs.items()}

        self.ops = ops
        self.weight = parameters.matrix(named("weight"), inputs, gated)
        self.bias = parameters.vector(named("bias")) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self.weight.value, self.bias.value if self.bias else None)


class GatedMLP:
    def __init__(
        self, ops: Ops, parameters: Parameters, hidden: int, width: int, *, bias: bool
    ) -> None:
        both = {"gate_proj": width, "up_proj": width}
        self.up = Linear(ops, parameters, both, hidden, bias=bias, gated=True)
        self.down = Linear(ops, parameters, {"down_proj": hidden}, width, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.up(x))
