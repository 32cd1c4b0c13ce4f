"""A checkpoint as its authors published it."""

from functools import cache

from torch import Tensor

from chitu.errors import ChituError
from chitu.weights.files import StoredTensor
from chitu.weights.formats import open_matrix
from chitu.weights.parameters import Parameters, Shape
from chitu.weights.scheme import Scheme
from chitu.weights.source import Source
from chitu.weights.tensors import Tensors


class PublishedCheckpoint:
    def __init__(
        self, stored: dict[str, StoredTensor], scheme: Scheme, parameters: Parameters
    ) -> None:
        for name, declared in parameters.ties.items():
            if twin := stored.pop(name, None):
                original = stored.setdefault(declared, twin)
                if original is not twin and not _equal(original, twin):
                    raise ChituError(f"config.json ties {name} to {declared}, but they differ")
        self._tensors, self._unused = Tensors(stored), parameters.unused
        self._open = cache(lambda name, shape: open_matrix(self._tensors, name, shape, scheme))

    def vector(self, name: str, length: int) -> Tensor:
        return self._tensors.take(name, (length,)).read(...)

    def matrix(self, name: str, shape: Shape) -> Source:
        return self._open(name, shape)

    def check_all_taken(self) -> None:
        for name, tensor in self._tensors.stored.items():
            # GPTQ's tools save a bias of zeros for a layer that has none.
            is_gptq_bias = name.endswith(".bias") and f"{name[:-4]}qweight" in self._tensors
            if is_gptq_bias and not tensor.read(...).any():
                self._tensors.take(name, None)
        self._tensors.check_all_taken(self._unused)


def with_draft_layer(
    stored: dict[str, StoredTensor], draft: dict[str, StoredTensor], prefix: str
) -> dict[str, StoredTensor]:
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


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    pieces = (slice(first, first + 256) for first in range(0, a.shape[0], 256))
    return a.shape == b.shape and all(a.read(rows).equal(b.read(rows)) for rows in pieces)
