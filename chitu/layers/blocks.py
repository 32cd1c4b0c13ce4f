"""Transformer blocks: a token mixer and an MLP on the residual stream, with their norms."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from chitu.layers.norm import Norm
from chitu.ops.reference import Ops
from chitu.ops.types import AttentionSpec, Batch
from chitu.protocol.cache import PagedState


class Residual:
    """The residual stream. An addition is deferred, so that it can fuse with the next norm."""

    def __init__(self, ops: Ops, stream: Tensor) -> None:
        self._ops, self._stream, self._scale = ops, stream, 1.0
        self._update: Tensor | None = None

    def add(self, update: Tensor, scale: float = 1.0) -> None:
        self.value()  # applies any earlier one
        self._update, self._scale = update, scale

    def normed(self, norm: Norm) -> Tensor:
        update, self._update = self._update, None
        return norm(self._stream, update, self._scale)

    def value(self) -> Tensor:
        """[tokens, width]. Later additions change it in place."""
        if self._update is not None:
            self._ops.add(self._update, self._stream, self._scale)
            self._update = None
        return self._stream

    def replace(self, stream: Tensor) -> None:
        self._stream, self._update = stream, None


class Mixer(Protocol):
    """The part of a block that looks at other tokens: attention, or a recurrence."""

    states: list[PagedState]  # what it caches between steps
    working_width: int  # activations that it holds for a token at once, at most

    @property
    def heads(self) -> AttentionSpec | None:
        """Its shape, if it is plain attention that a GPU library could run."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


class FeedForward(Protocol):
    """The part of a block that takes each token alone: a dense MLP, or experts."""

    @property
    def working_width(self) -> int: ...

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """It may skip the rows that `batch.wanted` leaves out."""


class Block(Protocol):
    """One layer of a model. The cache and the memory plan are sized from its two parts."""

    @property
    def mixer(self) -> Mixer | None: ...

    @property
    def mlp(self) -> FeedForward | None: ...

    def __call__(self, h: Residual, batch: Batch) -> None: ...


@dataclass(frozen=True)
class PreNormBlock:
    """h += f(norm(h)), as in Llama."""

    mixer_norm: Norm | None  # None: the stream has just been normed
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    scale: float = 1.0  # of both updates

    def __call__(self, h: Residual, batch: Batch) -> None:
        x = h.normed(self.mixer_norm) if self.mixer_norm else h.value()
        h.add(self.mixer(x, batch), self.scale)
        h.add(self.mlp(h.normed(self.mlp_norm), batch), self.scale)


@dataclass(frozen=True)
class SingleBlock:
    """h += f(norm(h)), where f is a mixer or an MLP, as in Nemotron-H."""

    norm: Norm
    mixer: Mixer | None = None
    mlp: FeedForward | None = None

    def __call__(self, h: Residual, batch: Batch) -> None:
        part = self.mixer or self.mlp
        assert part
        h.add(part(h.normed(self.norm), batch))


@dataclass(frozen=True, kw_only=True)
class SandwichBlock:
    """h += post_norm(f(pre_norm(h))). Without the pre-norms, it is OLMo 2's block."""

    pre_mixer_norm: Norm | None
    mixer: Mixer
    post_mixer_norm: Norm
    pre_mlp_norm: Norm | None
    mlp: FeedForward
    post_mlp_norm: Norm

    def __call__(self, h: Residual, batch: Batch) -> None:
        x = h.normed(self.pre_mixer_norm) if self.pre_mixer_norm else h.value()
        h.add(self.post_mixer_norm(self.mixer(x, batch)))
        x = h.normed(self.pre_mlp_norm) if self.pre_mlp_norm else h.value()
        h.add(self.post_mlp_norm(self.mlp(x, batch)))


@dataclass(frozen=True)
class PostNormBlock:
    """h = norm(h + f(h)), as in BERT."""

    mixer: Mixer
    mixer_norm: Norm
    mlp: FeedForward
    mlp_norm: Norm

    def __call__(self, h: Residual, batch: Batch) -> None:
        h.add(self.mixer(h.value(), batch))
        h.replace(h.normed(self.mixer_norm))
        h.add(self.mlp(h.value(), batch))
        h.replace(h.normed(self.mlp_norm))
