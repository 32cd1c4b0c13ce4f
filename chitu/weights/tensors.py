"""Hands out a checkpoint's tensors by name, and accounts for every one."""

from collections.abc import Collection, Sequence
from itertools import accumulate

import torch

from chitu.errors import ChituError
from chitu.ops.encoding import FLOATS
from chitu.weights.files import StoredTensor
from chitu.weights.parameters import Shape

# Old checkpoints saved rotary frequencies. The others are static scales for activations.
_NOT_NEEDED = (
    "rotary_emb.inv_freq",
    ".input_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".output_scale",
    ".prob_output_scale",
)


class Tensors:
    def __init__(self, stored: dict[str, StoredTensor]) -> None:
        self.stored = stored
        self._left = set(stored)

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def take(
        self, name: str, shape: Shape | None, dtypes: Collection[torch.dtype | str] = tuple(FLOATS)
    ) -> StoredTensor:
        if not (tensor := self.stored.get(name)):
            raise ChituError(f"the checkpoint lacks {name}")
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise ChituError(
                f"{name} is stored as {tensor.dtype}, not {wanted}".replace("torch.", "")
            )
        if shape is not None and tensor.shape != shape:
            raise ChituError(
                f"{name} has shape {list(tensor.shape)}; config.json implies {list(shape)}"
            )
        self._left.discard(name)
        return tensor

    def check_all_taken(self, unused: Sequence[str]) -> None:
        """`unused` are prefixes of those that the model knows of and does without."""
        excused = set(unused)
        left = sorted(
            name
            for name in self._left
            if not name.endswith(_NOT_NEEDED)
            and excused.isdisjoint(accumulate(f"{word}." for word in name.split(".")))
        )
        if left:
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise ChituError(
                f"config.json has no place for the checkpoint's {', '.join(left[:3])}{more}"
            )
