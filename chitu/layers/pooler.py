"""Makes one vector or score of a text's hidden states.

Each text goes through alone, so that its result can't depend on the others in its step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from chitu.checkpoint.pooling import Dense, Mode, Pipeline
from chitu.errors import ChituError
from chitu.ops.reference import Ops
from chitu.weights.parameters import MatrixParameter, Parameters

Stage = Callable[[Tensor], Tensor]  # on float32 [1, width]

_ACTIVATIONS: dict[str, Stage] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "ReLU": torch.relu,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
}


@dataclass(frozen=True)
class Projection:
    ops: Ops
    matrix: MatrixParameter
    activation: str = "Identity"

    def __call__(self, x: Tensor) -> Tensor:
        y = self.ops.linear(x.to(self.ops.dtype), [self.matrix.value])
        return _ACTIVATIONS[self.activation](y.float())


@dataclass
class YesNo:
    """The logit of "yes" less that of "no", from just those two rows of the LM head."""

    ops: Ops
    table: MatrixParameter
    scale: float
    soft_cap: float | None
    _rows: Tensor = field(init=False)

    def choose(self, yes: int, no: int) -> None:
        """Is called once the weights are loaded."""
        if not (0 <= yes < self.table.shape[0] and 0 <= no < self.table.shape[0]):
            raise ChituError(f"the reranker's answers, {yes} and {no}, are not in its vocabulary")
        tokens = torch.tensor([yes, no], dtype=torch.int32, device=self.ops.device.torch_device)
        self._rows = self.ops.embed(tokens, self.table.value).float() * self.scale

    def __call__(self, x: Tensor) -> Tensor:
        logits = (self._rows * x).sum(1, keepdim=True)
        if self.soft_cap:
            logits = (logits / self.soft_cap).tanh() * self.soft_cap
        return logits[:1] - logits[1:]


@dataclass(frozen=True)
class Classifier:
    """A model's own head, which ends in one logit."""

    mode: Mode
    stages: Sequence[Stage]


class Pooler:
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        pipeline: Pipeline,
        hidden_size: int,
        classifier: Classifier | None,
    ) -> None:
        self.pipeline = pipeline
        self.modes = (classifier.mode,) if classifier else pipeline.modes
        self.stages = list(classifier.stages) if classifier else []
        self.width = 1 if classifier else hidden_size * len(self.modes)  # of the result
        for stage in pipeline.stages:
            if isinstance(stage, Dense):
                self.stages.append(self._dense(ops, parameters.under(stage.path), stage))
                self.width = stage.out_features
            else:
                self.stages.append(partial(functional.normalize, dim=1))
        self.stages.append(_ACTIVATIONS[pipeline.activation])
        if pipeline.task == "score" and self.width != 1:
            raise ChituError(f"a reranker must give one score, and this one gives {self.width}")

    def __call__(self, hidden: Tensor, skip: int) -> Tensor:
        """[tokens, hidden size] to float32 [1, width]. Pooling leaves out `skip` leading tokens."""
        skip = min(skip, len(hidden) - 1)
        x = torch.cat([_pool(mode, hidden[skip:], skip) for mode in self.modes])[None]
        for stage in self.stages:
            x = stage(x)
        return x

    def _dense(self, ops: Ops, parameters: Parameters, dense: Dense) -> Stage:
        if dense.in_features != self.width:
            raise ChituError(f"{dense.path} takes {dense.in_features} values, not {self.width}")
        shape = (dense.out_features, dense.in_features)
        matrix = parameters.matrix("linear", *shape, bias=dense.bias, role="float32")
        project = Projection(ops, matrix, dense.activation_function)
        if not dense.use_residual:
            return project
        residual = _ACTIVATIONS["Identity"]
        if dense.in_features != dense.out_features:
            residual = Projection(ops, parameters.matrix("residual", *shape, role="float32"))
        return lambda x: project(x) + residual(x)


def _pool(mode: Mode, rows: Tensor, first: int) -> Tensor:
    """`first` is the position of the first row."""
    match mode:
        case "cls":
            return rows[0].float()
        case "lasttoken":
            return rows[-1].float()
        case "max":
            return rows.amax(0).float()
        case "mean":
            return rows.sum(0, dtype=torch.float32) / len(rows)
        case "mean_sqrt_len_tokens":
            return rows.sum(0, dtype=torch.float32).div(len(rows) ** 0.5)
        case "weightedmean":
            weights = torch.arange(first + 1, first + 1 + len(rows), device=rows.device).float()
            return (rows * weights[:, None]).sum(0) / weights.sum()
