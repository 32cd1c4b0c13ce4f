"""Room for a few LoRA adapters beside a model's projections, and reading an adapter into it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from chitu.checkpoint.adapter import LoraModule, open_adapter
from chitu.errors import ChituError
from chitu.ops.encoding import FLOATS, Encoded
from chitu.ops.reference import Ops
from chitu.ops.types import Matrix
from chitu.protocol.messages import Adapter
from chitu.weights.parameters import MatrixParameter, Parameters
from chitu.weights.tensors import Tensors, as_torch

_TOWER = re.compile(r"(^|\.)(\w+_tower|visual|vision_model|multi_modal_projector|connector)\.")


def adaptable(parameters: Parameters, mtp_prefix: str | None) -> list[MatrixParameter]:
    """The matrices of a model's layers that are multiplied by themselves, as they are stored."""
    return [
        matrix
        for matrix in parameters.matrices
        if matrix.role in ("projection", "plain")
        and not matrix.derive
        and _key(matrix.shards[0].name)
        and not re.search(r"experts?\.|kv_b_proj|wo_a", matrix.shards[0].name)
        and not (mtp_prefix and matrix.name.startswith(mtp_prefix))
    ]


def lora_bytes(matrices: list[MatrixParameter], slots: int, rank: int, dtype: torch.dtype) -> int:
    padded = rank + -rank % 32  # as the CPU's panels are
    return slots * padded * sum(sum(matrix.shape) for matrix in matrices) * dtype.itemsize


@dataclass(frozen=True)
class LoraWeights:
    """Every slot has an A and a B for every matrix, at one rank. Zeros fill what an adapter lacks.

    So recorded steps stay valid as adapters come and go.
    """

    slots: Mapping[MatrixParameter, list[Matrix]]  # each slot's A and B, in turn
    shapes: Mapping[str, tuple[int, ...]]  # of the whole model's adaptable tensors, by their keys
    rank: int
    dtype: torch.dtype

    @classmethod
    def empty(
        cls,
        ops: Ops,
        own: list[MatrixParameter],
        whole: list[MatrixParameter],
        slots: int,
        rank: int,
        dtype: torch.dtype,
    ) -> "LoraWeights":
        """`own` are this rank's matrices. `whole` are all ranks', so that all refuse alike."""
        matrices = {
            matrix: [
                ops.matrix(shape, FLOATS[dtype], dtype, None)
                for shape in [(rank, matrix.shape[1]), (matrix.shape[0], rank)] * slots
            ]
            for matrix in own
        }
        shapes = {_key(shard.name): shard.shape for each in whole for shard in each.shards}
        return cls(matrices, shapes, rank, dtype)

    def load(self, slot: int, adapter: Adapter) -> str | None:
        """Raises ChituError if it does not suit the model. The slot may then hold anything.

        Returns a module of a tower that it changes, if any. That part is not loaded.
        """
        files = open_adapter(adapter.path)
        if files.adapter.digest != adapter.digest:
            raise ChituError(f"{adapter.path} has changed since it was loaded: load it again")
        if files.rank > self.rank:
            raise ChituError(f"its rank is {files.rank}, and infer.max_lora_rank is {self.rank}")
        # Text never passes through a tower.
        modules = {name: each for name, each in files.modules.items() if not _TOWER.search(name)}
        if not modules:
            raise ChituError("it adapts no part of the language model")
        pairs = {_key(name): self._read(name, module) for name, module in modules.items()}
        for matrix, slots in self.slots.items():
            [shard] = matrix.shards
            a, b = torch.zeros(0, matrix.shape[1]), torch.zeros(matrix.shape[0], 0)
            if pair := pairs.get(_key(shard.name)):
                a = pair[0][:, shard.columns.start : shard.columns.stop]
                b = pair[1][shard.rows.start : shard.rows.stop]
            spare = self.rank - len(a)
            padded = pad(a, (0, 0, 0, spare)), pad(b, (0, spare))
            for target, rows in zip(slots[2 * slot : 2 * slot + 2], padded, strict=True):
                target.write_rows(0, Encoded(rows.to(self.dtype).contiguous()))
        # Training on text alone leaves a tower's B at zero.
        left = as_torch({n: each.b for n, each in files.modules.items() if n not in modules})
        return next((name for name, b in left.items() if b.read(...).any()), None)

    def _read(self, name: str, module: LoraModule) -> tuple[Tensor, Tensor]:
        """A, and B times the scale."""
        if not (shape := self.shapes.get(_key(name))):
            raise ChituError(
                f"it adapts {name}, which this model lacks or chitu does not adapt, as with "
                "experts, routers, kv_b_proj, the embedding and the head"
            )
        if (theirs := (module.b.shape[0], module.a.shape[1])) != shape:
            raise ChituError(f"its {name} is for {list(theirs)}, and this model's is {list(shape)}")
        tensors = Tensors(as_torch({f"{name}.lora_A": module.a, f"{name}.lora_B": module.b}))
        a, b = (tensors.take(each, None).read(...).float() for each in tensors.stored)
        b = b * module.scale
        if not (a.to(self.dtype).isfinite().all() and b.to(self.dtype).isfinite().all()):
            raise ChituError(f"its {name} has values that are not finite")
        return a, b


def _key(name: str) -> str:
    """A module's name from its layer's number on. What comes before depends on who saved it."""
    match = re.search(r"\.(\d+\..+?)(\.weight)?$", name)
    return match[1] if match else ""
