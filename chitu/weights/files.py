"""Lists the tensors of a checkpoint folder, and reads parts of them on demand."""

import json
import logging
import mmap
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from chitu.checkpoint.hf import WEIGHT_FORMATS, weight_files
from chitu.errors import ChituError

log = logging.getLogger(__name__)

DTYPES = {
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
    dtype: torch.dtype | str  # the file's word for it, if it is none of DTYPES
    read: Callable[[Index], Tensor]


Stored = dict[str, StoredTensor]  # by name


def open_folder(folder: Path, load_format: str = "auto") -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    _warn_of_two_saves(shards := weight_files(folder, load_format))
    for shard in shards:
        found = open_shard(shard)
        if twice := found.keys() & tensors.keys():
            raise ChituError(f"the tensor {min(twice)} is in {shard} and in another file too")
        tensors |= found
    return tensors


def _warn_of_two_saves(shards: list[Path]) -> None:
    """Saving in shards leaves an earlier save's whole file, and saving whole leaves an index."""
    for whole in (shard for shard in shards if shard.name in WEIGHT_FORMATS["auto"]):
        if len(shards) == 1 and any(whole.parent.glob(f"{whole.stem}*-of-*{whole.suffix}")):
            log.warning(
                "%s has shards beside it. It is loaded and they are not, as in transformers: "
                "remove it if they are the later save",
                whole,
            )


def open_shard(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise ChituError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull`")
        return _open_pickle(path) if path.suffix == ".bin" else _open_safetensors(path)
    except FileNotFoundError:
        raise ChituError(f"the shard {path} is missing") from None
    except pickle.UnpicklingError:
        raise ChituError(f"{path} is damaged, or holds objects other than weights") from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0] or "it ends early"
        raise ChituError(f"{path} is truncated or damaged: {cause}") from None


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The library would parse the whole header for each read, so it only checks the file."""
    with safe_open(path, "pt"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()

    def read(entry: dict[str, Any], index: Index) -> Tensor:
        start, stop = (data + offset for offset in entry["data_offsets"])
        if start == stop:
            return torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]])[index]
        first = start - start % mmap.ALLOCATIONGRANULARITY
        # Mapped anew for each read, so that the file leaves our resident memory as we go.
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), stop - first, offset=first, access=mmap.ACCESS_COPY)
        dtype = DTYPES[entry["dtype"]]
        whole = torch.frombuffer(mapped, dtype=dtype, offset=start - first).view(entry["shape"])
        return whole[index].clone() if start % dtype.itemsize else whole[index]

    return {
        name: StoredTensor(
            tuple(entry["shape"]), DTYPES.get(entry["dtype"], entry["dtype"]), partial(read, entry)
        )
        for name, entry in header.items()
        if name != "__metadata__"
    }


def _open_pickle(path: Path) -> dict[str, StoredTensor]:
    # Files from before torch 1.6 are not zip archives, and can't be mapped.
    content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    if not isinstance(content, dict) or not all(isinstance(t, Tensor) for t in content.values()):
        raise ChituError(f"{path} is not a table of tensors by name")
    return {
        name: StoredTensor(
            tuple(t.shape),
            t.dtype,
            t.detach().__getitem__,
        )
        for name, t in content.items()
    }
