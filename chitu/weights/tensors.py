"""A checkpoint's tensors as torch's, of which parts are read on demand."""

import pickle
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from pathlib import Path
from types import EllipsisType

import torch
from torch import Tensor

from chitu.checkpoint.base import Checkpoint, Extent, RawTensor
from chitu.errors import ChituError
from chitu.ops.encoding import FLOATS
from chitu.weights.parameters import Shape

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
# Old checkpoints saved rotary frequencies. The others are static scales for activations and the KV
# cache, and the zeros that go with them.
_NOT_NEEDED = (
    "rotary_emb.inv_freq",
    ".activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".output_scale",
    ".prob_output_scale",
    *(f".{of}_zero_point" for of in ("input", "output", "q", "k", "v")),
    *(f".{of}_global_scale" for of in ("output", "q", "k", "v")),
    "k_proj.k_bias",  # ModelOpt's, which centre a cache's entries
    "v_proj.v_bias",
)

Index = slice | tuple[slice, ...] | EllipsisType


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # for any other than _DTYPES its name, and then rows are read as bytes
    read: Callable[[Index], Tensor]
    columns: Tensor | None = None  # of rows that are read as bytes: where each input is stored

    @property
    def extent(self) -> Extent | None:
        """Where a file has just what `read` gives. A tensor with any other `read` has none."""
        return self.read.raw.extent if isinstance(self.read, _Unchanged) else None

    def take_rows(self, order: Tensor) -> "StoredTensor":
        def read(index: Index) -> Tensor:
            rows, *rest = index if isinstance(index, tuple) else (index,)
            return self.read(...).index_select(0, order[rows])[:, *rest]

        return replace(self, shape=(len(order), *self.shape[1:]), read=read)

    def take_columns(self, order: Tensor) -> "StoredTensor":
        shape = (self.shape[0], len(order))
        if isinstance(self.dtype, str):  # only its number format can tell them apart
            return replace(self, shape=shape, columns=order)
        return replace(self, shape=shape, read=lambda index: self.read(index)[:, order])

    def mapped(self, change: Callable[[Tensor], Tensor], shape: Shape = ()) -> "StoredTensor":
        """A small tensor of floats, changed as a whole."""
        shape = shape or self.shape
        return StoredTensor(
            shape, torch.float32, lambda index: change(self.read(...).float()).reshape(shape)[index]
        )


Stored = dict[str, StoredTensor]  # by name


def open_tensors(checkpoint: Checkpoint) -> Stored:
    """Downloads the weights if need be, and reads none of them."""
    return as_torch(checkpoint.tensors(_unpickle))


def as_torch(tensors: Mapping[str, RawTensor]) -> Stored:
    return {
        name: StoredTensor(raw.shape, _DTYPES.get(raw.dtype, raw.dtype), _Unchanged(raw))
        for name, raw in tensors.items()
    }


class Tensors:
    """Hands out a checkpoint's tensors by name, and accounts for every one."""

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
                f"{name} has shape {list(tensor.shape)}; the model's config implies {list(shape)}"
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
                f"the model's config has no place for the checkpoint's {', '.join(left[:3])}{more}"
            )


@dataclass(frozen=True)
class _Unchanged:
    raw: RawTensor

    def __call__(self, index: Index) -> Tensor:
        return _read(self.raw, index)


def _read(raw: RawTensor, index: Index) -> Tensor:
    """No bytes are kept between reads, so that a file leaves our memory as loading goes."""
    dtype, shape = _DTYPES.get(raw.dtype, torch.uint8), raw.shape
    rows, *rest = index if isinstance(index, tuple) else (index,)
    if raw.part and raw.dtype in _DTYPES and isinstance(rows, slice) and rows.step is None:
        wanted, row = range(shape[0])[rows], prod(shape[1:]) * dtype.itemsize
        data = raw.part(wanted.start * row, (wanted.start + len(wanted)) * row)
        shape, index = (len(wanted), *shape[1:]), (slice(None), *rest)
    else:
        data = raw.data()
    if not data:
        return torch.empty(shape, dtype=dtype)[index]
    shape = shape if raw.dtype in _DTYPES else (*shape[:-1], -1)
    whole = torch.frombuffer(data, dtype=dtype).view(shape)
    return whole[index].clone() if whole.data_ptr() % dtype.itemsize else whole[index]


def _unpickle(path: Path) -> dict[str, RawTensor]:
    try:  # files from before torch 1.6 are not zip archives, and can't be mapped
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ChituError(f"{path} is damaged, or holds objects other than weights") from None
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise ChituError(f"{path} is not a table of tensors by name")
    names = {dtype: name for name, dtype in _DTYPES.items()}

    def raw(tensor: Tensor) -> RawTensor:
        flat = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
        data, dtype = flat.view(torch.uint8).numpy().data, tensor.dtype
        return RawTensor(tuple(tensor.shape), names.get(dtype, str(dtype)), lambda: data)

    return {name: raw(tensor) for name, tensor in content.items()}
