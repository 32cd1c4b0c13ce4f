"""The types that the ops take and return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from chitu.ops.batch import AttentionMetadata
from chitu.ops.encoding import Encoded, Split

# How to draw one token. The noise depends on `key` alone; a temperature of 0 is greedy.
SAMPLING_ROW = np.dtype(
    [("key", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")]
)

# relu2 is the square of ReLU. swiglu_oai is gpt-oss's, which adds 1 to what it multiplies.
Activation = Literal["sigmoid", "silu", "gelu", "gelu_tanh", "relu2", "swiglu_oai"]
Replay = Callable[[int], Tensor]  # runs a recording on this many rows


@dataclass(frozen=True)
class PagedCache:
    data: Tensor  # [pages, heads, entries of a page, width of an entry]
    table: Tensor  # int32 [slots, pages of a slot]
    host_table: NDArray[np.int32]  # the same, to plan from
    stride: int = 1  # tokens that an entry stands for
    span: int = 0  # tokens of a page, which may keep only the latest; 0: as many as it has room for
    transposed: bool = False  # `data` is in the order of chitu.ops.transposed_keys

    @property
    def page_tokens(self) -> int:
        return self.span or self.data.shape[2] * self.stride


class WithHistory(NamedTuple):
    """An input whose earlier tokens count too: this step's rows, and a cache of those before."""

    x: Tensor
    past: PagedCache


class AttentionState(NamedTuple):
    """A softmax over some of a row's entries, which can be merged with others."""

    y: Tensor
    lse: Tensor  # float32 [rows, heads]: the log-sum-exp of the scores


@dataclass(frozen=True)
class AttentionSpec:
    """A layer's attention on one rank: what decides which GPU libraries can compute it."""

    queries: int  # heads
    cached: int  # KV heads
    key: int  # channels of a query, and of the start of an entry
    values: range  # an entry's channels
    soft_cap: float = 0.0
    causal: bool = True


class QKOptions(NamedTuple):
    """What is done to each head of the queries and keys: an RMSNorm, and then a rotation."""

    norms: tuple[Tensor, Tensor] | None  # the weights for queries, and for keys
    eps: float
    table: Tensor | None  # as for the op `rope`. It rotates a head's first channels
    interleaved: bool
    kv_scales: tuple[float, float] = (1.0, 1.0)  # the cache holds keys and values divided by these
    positions: Tensor | None = None  # in the table, if they are not the batch's. Only on a CPU


@dataclass
class DPMetadata:
    """What the data-parallel ranks know of each other's step. Like a tensor, it is refilled."""

    rows: list[int] = field(default_factory=list)  # of each rank
    has_prefill: bool = False  # any of them has prompt tokens


@dataclass(frozen=True)
class ImageInputs:
    """The images among a step's rows. Such a step runs eagerly."""

    rows: list[slice]  # of each
    # Of each, on the first stage: [its embeddings and then additions after layers, rows, width].
    features: list[Tensor]
    bidirectional: bool  # an image's rows see each other, and are all of it that is not cached
    # int64 [the step's rows, columns of the rotary table]: is added to the rotary positions.
    rotary_offsets: Tensor | None
    metadata: list[AttentionMetadata]  # of each, as if it were the step's only span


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
    rotary_positions: Tensor | None = None  # int32 [rows], where images make them differ
    images: ImageInputs | None = None
    segments: Tensor | None = None  # int32 [rows]: 1 in the second text of an encoder's pair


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

    def write_blocks(self, first: int, blocks: Tensor, split: Split) -> None:
        """The same as writing `split(blocks)`, which some ops can do without calling it."""
