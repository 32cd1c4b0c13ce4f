"""A checkpoint as its authors published it."""

import re
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.weights.files import Index, Stored, StoredTensor
from chitu.weights.formats import QuantConfig, open_matrix
from chitu.weights.parameters import Parameters, Shape, VectorParameter
from chitu.weights.source import Source
from chitu.weights.tensors import Tensors


class PublishedCheckpoint:
    """Reads a checkpoint's own tensors, and checks that the model has a place for each."""

    def __init__(self, stored: Stored, quant_config: QuantConfig, parameters: Parameters) -> None:
        for name, declared in parameters.ties.items():
            if twin := stored.pop(name, None):
                original = stored.setdefault(declared, twin)
                if original is not twin and not _equal(original, twin):
                    raise ChituError(f"config.json ties {name} to {declared}, but they differ")
        self._tensors, self._unused = Tensors(stored), parameters.unused
        self._open = cache(
            lambda name, shape: open_matrix(self._tensors, name, shape, quant_config)
        )

    def vector(self, vector: VectorParameter) -> Tensor:
        if not vector.choices:
            return self._tensors.take(vector.name, vector.shape).read(...)
        values = self._tensors.take(vector.name, vector.shape, (torch.int64, torch.int32)).read(...)
        if values.min() < 0 or values.max() >= vector.choices:
            raise ChituError(f"{vector.name} has a value outside 0 to {vector.choices - 1}")
        return values

    def matrix(self, name: str, shape: Shape) -> Source:
        return self._open(name, shape)

    def check_all_taken(self) -> None:
        for name, tensor in self._tensors.stored.items():
            # GPTQ's tools save a bias of zeros for a layer that has none.
            is_gptq_bias = name.endswith(".bias") and f"{name[:-4]}qweight" in self._tensors
            if is_gptq_bias and not tensor.read(...).any():
                self._tensors.take(name, None)
        self._tensors.check_all_taken(self._unused)


def with_draft_layer(stored: Stored, draft: Stored, prefix: str) -> Stored:
    """Takes the MTP layer from a checkpoint of its own, whatever number it has there."""
    marker = "eh_proj.weight"
    theirs = min(
        (name.removesuffix(marker) for name in draft if name.endswith(marker)), default=None
    )
    if theirs is None:
        raise ChituError(f"infer.mtp_path holds no MTP layer: no tensor is named *{marker}")
    return {name: t for name, t in stored.items() if not name.startswith(prefix)} | {
        prefix + name.removeprefix(theirs): t
        for name, t in draft.items()
        if name.startswith(theirs)
    }


def renamed(stored: Stored, names: dict[str, str]) -> Stored:
    """`names` maps patterns to their replacements, which apply in order."""
    for pattern, replacement in names.items():
        stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored.items()}
    return stored


def unstacked(stored: Stored) -> Stored:
    """With a tensor for each expert, where a layer has them all in two."""
    stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    result = {}
    for name, tensor in stored.items():
        prefix, _, last = name.rpartition(".")
        if last not in stacks or len(tensor.shape) != 3:
            result[name] = tensor
            continue
        count, rows, inputs = tensor.shape
        height = rows // len(stacks[last])
        for expert, (part, module) in product(range(count), enumerate(stacks[last])):
            read = partial(_read_stacked, tensor, expert, slice(part * height, (part + 1) * height))
            own = StoredTensor((height, inputs), tensor.dtype, read)
            result[f"{prefix}.{expert}.{module}.weight"] = own
    return result


def _read_stacked(stack: StoredTensor, expert: int, rows: slice, index: Index) -> Tensor:
    return stack.read((slice(expert, expert + 1), rows))[0][index]


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    pieces = (slice(first, first + 256) for first in range(0, a.shape[0], 256))
    return a.shape == b.shape and all(a.read(rows).equal(b.read(rows)) for rows in pieces)
