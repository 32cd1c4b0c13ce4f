"""A checkpoint's tensors as torch's, of which parts are read on demand."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType

import torch
from torch import Tensor

from chitu.checkpoint import open_checkpoint
from chitu.checkpoint.base import Checkpoint, RawTensor
from chitu.errors import ChituError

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
Index = slice | tuple[slice, ...] | EllipsisType


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # for any other than _DTYPES its name, and then rows are read as bytes
    read: Callable[[Index], Tensor]


Stored = dict[str, StoredTensor]  # by name


def open_tensors(checkpoint: Checkpoint) -> Stored:
    """Downloads the weights if need be, and reads none of them."""
    return as_torch(checkpoint.tensors(_unpickle))


def open_folder(folder: Path, load_format: str = "auto") -> Stored:
    return open_tensors(open_checkpoint(str(folder), load_format))


def as_torch(tensors: Mapping[str, RawTensor]) -> Stored:
    return {
        name: StoredTensor(raw.shape, _DTYPES.get(raw.dtype, raw.dtype), partial(_read, raw))
        for name, raw in tensors.items()
    }


def _read(raw: RawTensor, index: Index) -> Tensor:
    """The bytes are mapped anew for each read, so that a file leaves our memory as loading goes."""
    dtype = _DTYPES.get(raw.dtype, torch.uint8)
    if not (data := raw.data()):
        return torch.empty(raw.shape, dtype=dtype)[index]
    shape = raw.shape if raw.dtype in _DTYPES else (*raw.shape[:-1], -1)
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
