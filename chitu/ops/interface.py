"""The operations that models are made of. ops/reference.py says what each one computes.

Activations are [rows, width] in float32, with a row for each token of the step.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# How to draw one token. The noise depends on `key` alone; a temperature of 0 is greedy.
DRAW = np.dtype(
    [("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")]
)

Replay = Callable[[int], Tensor]  # runs a recording on this many rows


@dataclass(frozen=True)
class PagedCache:
    data: Tensor  # [pages, 2 (key, value), heads, page_size, head width]
    table: Tensor  # int32 [seats, pages of a seat]


@dataclass(frozen=True)
class Batch:
    """The tokens of one step. A seat's rows are adjacent, and its positions consecutive."""

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    seats: Tensor  # int32 [rows]
    caches: Mapping[str, PagedCache]  # by the name of the state that a layer declared


class Matrix(Protocol):
    """Weights of shape [outputs, inputs], in whatever layout suits the ops that made them.

    A gated matrix has 2 × outputs rows: the gates, and then the values.
    """

    def write_rows(self, first: int, rows: Tensor) -> None: ...


class Ops(Protocol):
    isa: str
    attention: str
    can_record: bool

    def matrix(self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool) -> Matrix: ...

    def embed(self, tokens: Tensor, table: Any) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Any, bias: Tensor | None = None) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def rotate(self, x: Tensor, positions: Tensor, table: Tensor) -> None: ...

    def store(self, k: Tensor, v: Tensor, batch: Batch, cache: PagedCache) -> None: ...

    def attend(
        self, q: Tensor, batch: Batch, cache: PagedCache, scale: float, window: int | None
    ) -> Tensor: ...

    def sample(self, logits: Tensor, draws: NDArray[np.void]) -> list[int]: ...

    def record(self, forward: Callable[[], Tensor]) -> Replay: ...
