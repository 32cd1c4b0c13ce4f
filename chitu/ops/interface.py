"""The operations that models are made of. The reference ops say what each one computes.

Activations are [rows, width], with a row for each token of the step. Cut into heads they are
[rows, heads, width]. Any view will do whose last dimension is contiguous. They are float32 on CPU,
and of the model's dtype on a GPU.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.batch import AttentionMetadata
from chitu.ops.device import Device
from chitu.ops.encoding import Encoded, Encoding

# How to draw one token. The noise depends on `key` alone; a temperature of 0 is greedy.
DRAW = np.dtype(
    [("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")]
)

Activation = Literal["silu", "gelu", "gelu_tanh"]
Replay = Callable[[int], Tensor]  # runs a recording on this many rows


@dataclass(frozen=True)
class PagedCache:
    data: Tensor  # [pages, heads, entries of a page, width of an entry]
    table: Tensor  # int32 [slots, pages of a slot]
    host_table: NDArray[np.int32]  # the same, to plan from
    stride: int = 1  # tokens that an entry stands for
    span: int = 0  # tokens of a page, which may keep only the latest; 0: as many as it has room for

    @property
    def page_tokens(self) -> int:
        return self.span or self.data.shape[2] * self.stride


class Recent(NamedTuple):
    """An input whose earlier tokens count too: this step's rows, and a cache of those before."""

    x: Tensor
    past: PagedCache


class Attended(NamedTuple):
    """A softmax over some of a row's entries, which can be merged with others."""

    y: Tensor
    masses: Tensor  # float32 [rows, heads]: the log-sum-exp of the scores


@dataclass(frozen=True)
class Heads:
    """A layer's attention on one rank: what decides which GPU libraries can compute it."""

    queries: int  # heads
    cached: int  # KV heads
    key: int  # channels of a query, and of the start of an entry
    values: range  # an entry's channels
    soft_cap: float = 0.0
    causal: bool = True


@dataclass
class DPMetadata:
    """What the data-parallel ranks know of each other's step. Like a tensor, it is refilled."""

    rows: list[int] = field(default_factory=list)  # of each rank
    has_prefill: bool = False  # any of them has prompt tokens


@dataclass(frozen=True)
class Batch:
    """The tokens of one step. A slot's rows are adjacent, and its positions consecutive.

    Where ops pad a recording's rows, the spare ones come last and have the slot -1.
    """

    tokens: Tensor  # int32 [rows]
    positions: Tensor  # int32 [rows]
    slots: Tensor  # int32 [rows]
    caches: Mapping[str, PagedCache]  # by the name of the state that a layer declared
    wanted: Tensor | None = None  # int32 [rows]: 0 where the output will go unread
    real: Tensor | None = None  # int32 [rows]: 0 where a row only pads
    dp_metadata: DPMetadata = field(default_factory=DPMetadata)
    attn_metadata: AttentionMetadata | None = None


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a router's logits become a token's experts and their weights."""

    chosen: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True  # the chosen weights sum to 1, before the scale
    scale: float = 1.0
    groups: int = 1  # of consecutive experts
    kept_groups: int = 1
    shared: bool = False  # every token also gets one last expert, with a weight of 1
    balanced: bool = False  # assign the experts round-robin, whatever the logits say


class Matrix(Protocol):
    """Weights [outputs, inputs] and their bias, in whatever layout suits the ops that made them."""

    def write_rows(self, first: int, rows: Encoded) -> None:
        """`first` is a multiple of 32. Threads may write different rows at once."""


class Ops(Protocol):
    dtype: torch.dtype  # of activations
    isa: str
    attention: str
    can_record: bool
    pads: bool  # a replay has all the rows that it was recorded with

    @property
    def device(self) -> Device: ...

    def matrix(
        self, shape: tuple[int, int], encoding: Encoding, coarsest: torch.dtype, bias: Tensor | None
    ) -> Matrix:
        """Products may round their inputs, and unpacked weights, as far as `coarsest`."""

    def empty(self, shape: tuple[int, ...]) -> Tensor: ...

    def embed(self, tokens: Tensor, table: Any, scale: float = 1.0, first: int = 0) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[Any],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor: ...

    def linear_by_head(self, x: Tensor, matrices: Sequence[Any]) -> Tensor: ...

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        wanted: Tensor | None,
        fixed: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[Any],
        held: range,
        limit: float = inf,
        activation: Activation = "silu",
    ) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def add_norm(
        self, x: Tensor, scale: float, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor: ...

    def add(self, x: Tensor, into: Tensor, scale: float = 1.0) -> None: ...

    def concat(self, a: Tensor, b: Tensor) -> Tensor: ...

    def rope(
        self,
        x: Tensor,
        positions: Tensor,
        table: Tensor,
        interleaved: bool,
        back: int = 0,
        undo: bool = False,
    ) -> None: ...

    def write_kv(self, x: Tensor, batch: Batch, cache: PagedCache, channel: int) -> None: ...

    def attend(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None,
        soft_cap: float = 0.0,
        causal: bool = True,
    ) -> Tensor: ...

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    def gate_by(self, x: Tensor, gates: Tensor, silu: bool = False) -> None: ...

    def indexer_topk(
        self, q: Tensor, weights: Tensor, batch: Batch, cache: PagedCache, top_k: int
    ) -> Tensor: ...

    def attend_partly(
        self,
        q: Tensor,
        batch: Batch,
        cache: PagedCache,
        values: range,
        scale: float,
        window: int | None = None,
        chosen: Tensor | None = None,
        soft_cap: float = 0.0,
        causal: bool = True,
    ) -> Attended: ...

    def merge(self, own: Attended, other: Attended | None, sinks: Tensor) -> Tensor: ...

    def convolve(self, recent: Recent, weights: Tensor, batch: Batch) -> Tensor: ...

    def compress(self, recent: Recent, offsets: Tensor, width: int, batch: Batch) -> Tensor: ...

    def delta_rule(
        self,
        q: Tensor,
        k: Recent,
        v: Recent,
        gates: Recent,
        rates: tuple[Tensor, Tensor],
        batch: Batch,
        memories: PagedCache,
        lag: int,
    ) -> Tensor: ...

    def hyper_connection(
        self, logits: Tensor, scales: Tensor, offsets: Tensor, streams: int, eps: float, rounds: int
    ) -> Tensor: ...

    def mix(self, streams: Tensor, weights: Tensor, update: Tensor | None = None) -> Tensor: ...

    def sample(
        self, logits: Tensor, draws: NDArray[np.void], keys: Tensor | None = None
    ) -> Tensor: ...

    def on_host(self, work: Callable[..., None], *tensors: Tensor) -> None: ...

    def record(self, forward: Callable[[], Tensor]) -> Replay: ...
