"""The start of a GGUF file: its metadata, and where its tensors lie.

gguf.GGUFReader makes arrays for every token, which takes seconds in each process. This passes over
a list of strings, and decodes it only for whoever asks.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from chitu.errors import ChituError

_NUMBERS = {
    GGUFValueType[name]: code
    for name, code in {
        "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i",
        "UINT64": "Q", "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
    }.items()
}  # fmt: skip
_NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3"}  # that the gguf package does not know yet
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 1 << 22

Read = Callable[[int, int], bytes]  # a file's bytes, from a start to a stop within it


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    dtype: str
    start: int
    stop: int


@dataclass(frozen=True)
class Strings:
    """A list of strings as it is stored, each after its length."""

    count: int
    data: bytes

    def __len__(self) -> int:
        return self.count

    def decode(self) -> list[str]:
        data, end, texts = self.data, 0, []
        for _ in range(self.count):
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            texts.append(data[start:end].decode(errors="replace"))
        return texts


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(name: str, size: int, read: Read) -> Header:
    """Also checks that the file, of `size` bytes, has all of its tensors."""
    cursor = _Cursor(size, read)
    try:
        _check_version(name, cursor)
        tensor_count, key_count = cursor.numbers("Q", 2)
        metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(key_count)}
        listed = [cursor.tensor() for _ in range(tensor_count)]
        data = cursor.at + -cursor.at % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    except EOFError:
        raise ChituError(f"{name} is cut short or damaged: it ends within its header") from None
    except (ValueError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise ChituError(f"{name} has a damaged header: {error}") from None

    tensors = {}
    for tensor, dimensions, number, offset in listed:
        if number not in GGML_QUANT_SIZES:
            raise ChituError(
                f"{name} stores {tensor} as {_NEWER_TYPES.get(number, f'type {number}')}, which "
                "chitu does not read. Use a file of another type, such as Q4_K_M"
            )
        block, block_bytes = GGML_QUANT_SIZES[dtype := GGMLQuantizationType(number)]
        if tensor in tensors or not dimensions or not all(dimensions) or dimensions[0] % block:
            raise ChituError(f"{name} has a damaged header, at the tensor {tensor}")
        stop = data + offset + prod(dimensions) // block * block_bytes
        tensors[tensor] = TensorInfo(dimensions[::-1], dtype.name, data + offset, stop)
    if (needed := max((each.stop for each in tensors.values()), default=0)) > size:
        raise ChituError(
            f"{name} is cut short: it has {size:,} of {needed:,} bytes. Download it again"
        )
    return Header(metadata, tensors)


def _check_version(name: str, cursor: "_Cursor") -> None:
    if (magic := cursor.take(4)) == b"vers":
        raise ChituError(f"{name} is a Git LFS pointer, not weights: run `git lfs pull`")
    if magic != b"GGUF":
        raise ChituError(f"{name} is not a GGUF file")
    if (version := cursor.number("I")) not in (2, 3):
        kind = f"of version {version}" if version & 0xFFFF else "big-endian"
        raise ChituError(f"{name} is {kind}; chitu reads little-endian GGUF of versions 2 and 3")


class _Cursor:
    """Reads ahead in growing steps, since the file may be far away."""

    def __init__(self, size: int, read: Read) -> None:
        self._size, self._read, self._data = size, read, b""
        self.at = 0

    def take(self, count: int) -> bytes:
        self.at += count
        self._reach(self.at)
        return self._data[self.at - count : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, dimensions, type and offset."""
        return self.text(), self.numbers("Q", self.number("I")), self.number("I"), self.number("Q")

    def value(self, number: int) -> Any:
        kind = GGUFValueType(number)
        if kind != GGUFValueType.ARRAY:
            return self.text() if kind == GGUFValueType.STRING else self.number(_NUMBERS[kind])
        kind, count = GGUFValueType(self.number("I")), self.number("Q")
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == GGUFValueType.ARRAY:
            return [self.value(kind) for _ in range(count)]
        end = self.at
        for _ in range(count):
            if end + 8 > len(self._data):
                self._reach(end + 8)
            end += 8 + _LENGTH.unpack_from(self._data, end)[0]
        return Strings(count, self.take(end - self.at))

    def _reach(self, stop: int) -> None:
        if (have := len(self._data)) < stop <= self._size:
            self._data += self._read(have, min(max(stop, 2 * have, _FIRST_READ), self._size))
        if stop > len(self._data):
            raise EOFError
