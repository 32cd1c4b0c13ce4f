"""What every kind of checkpoint gives, in Hugging Face's names and conventions."""

import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from chitu.errors import ChituError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LARGEST_COPY = 1 << 19  # bytes. Up to here, copying costs less than mapping and unmapping
_OPEN_FILES = 32


class Extent(NamedTuple):
    """Some bytes of a file."""

    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class RawTensor:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]  # in elements, outermost dimension first
    dtype: str  # safetensors' name, such as BF16, or else the checkpoint's own, such as Q4_K
    data: Callable[[], memoryview]  # its bytes, row after row. Called for every read
    part: Callable[[int, int], memoryview] | None = None  # data()[start:stop], for less work
    extent: Extent | None = None  # that holds `data`


# Opens a file that torch.save wrote. Only torch can, so whoever has torch passes this in.
Unpickle = Callable[[Path], Mapping[str, RawTensor]]


class Checkpoint(ABC):
    """A stored model. Each method reads only what it needs, and raises ChituError if it can't.

    A kind of checkpoint with other names or layouts translates them, so that no model, tokenizer
    or loader has to know which kind it was given.
    """

    def __init__(self, location: str) -> None:
        self.location = location

    def __str__(self) -> str:
        return self.location

    @abstractmethod
    def has_config(self) -> bool:
        """A checkpoint may hold just a tokenizer, or just a draft layer."""

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """The language model's architecture, in config.json's keys."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """Sampling defaults and stop tokens, in generation_config.json's keys. It may be empty."""

    @abstractmethod
    def tokenizer(self) -> "Tokenizer":
        """With all of its added tokens."""

    @abstractmethod
    def tokenizer_config(self) -> dict[str, Any]:
        """In tokenizer_config.json's keys, such as `bos_token`. It may be empty."""

    @abstractmethod
    def chat_template(self) -> str | None:
        """Jinja source."""

    @abstractmethod
    def tensors(self, unpickle: Unpickle) -> dict[str, RawTensor]:
        """By name. This downloads the weights if need be."""

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Those that hold the tensors. This downloads them if need be."""

    @abstractmethod
    def save_metadata(self, folder: Path) -> None:
        """Writes all but the tensors into an empty folder, as a Hugging Face checkpoint's files."""

    def settled_config(self) -> dict[str, Any]:
        """`config`, with what only the tensors can tell. This downloads them if need be."""
        return self.config()

    def image_processor_config(self) -> dict[str, Any]:
        """In preprocessor_config.json's keys. It is empty if the checkpoint has none."""
        return {}

    def implied_tokens(self) -> dict[str, str]:
        """Tokens such as `bos_token` that `tokenizer_config` need not name."""
        return {}

    def hf_folder(self, *, weights: bool = False) -> Path:
        """A local folder for transformers to load. Only with `weights` are those downloaded."""
        raise ChituError(f"{self} is not a folder in Hugging Face's format")

    def extra_files(self, pattern: str) -> list[Path]:
        """Files that come with the model, such as a prompt encoder, by a glob pattern."""
        return []

    def extra_quantization_configs(self) -> dict[str, dict[str, Any]]:
        """What some tools write in place of `quantization_config`, by the name of its file."""
        return {}


def identity_of(files: list[Path]) -> list[tuple[str, int, int, int]]:
    """Changes if the files do. It has their sizes and times, since hashing would read them all."""
    stats = [(path.resolve(), path.stat()) for path in files]
    return [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


class TensorFiles:
    """Reads tensors from a checkpoint's files, and keeps the last few of those open.

    That spares each read an `open`, and lets the kernel see that reads follow on, and read ahead.
    Advising it, with WILLNEED or HUGEPAGE, was measured to be slower.
    """

    def __init__(self) -> None:
        self._open = lru_cache(_OPEN_FILES)(_OpenFile)

    def tensor(
        self, path: Path, shape: tuple[int, ...], dtype: str, start: int, stop: int
    ) -> RawTensor:
        part = partial(self._read, path, start)
        return RawTensor(
            shape, dtype, partial(part, 0, stop - start), part, Extent(path, start, stop)
        )

    def _read(self, path: Path, base: int, start: int, stop: int) -> memoryview:
        """The result is private, and leaves resident memory as soon as it is dropped."""
        file, size = self._open(path), stop - start
        if size > _LARGEST_COPY:
            return file.map(base + start, size)
        copy = memoryview(bytearray(size))
        if size and os.preadv(file.descriptor, [copy], base + start) < size:
            raise ChituError(f"{path} is truncated: it has changed since it was opened")
        return copy


class _OpenFile:
    """It closes once no thread holds it."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def map(self, start: int, size: int) -> memoryview:
        before = start % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(
            self.descriptor, before + size, offset=start - before, access=mmap.ACCESS_COPY
        )
        return memoryview(mapped)[before:]
