"""The skeleton of every model: an embedding, layers on a residual stream, and a head."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from chitu.layers.linear import Linear
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Ops
from chitu.protocol.state import PagedState
from chitu.weights.parameters import MatrixParameter, Parameters


class FeedForward(Protocol):
    working_width: int  # values that it holds for a token at once, at most

    def __call__(self, x: Tensor, wanted: Tensor | None) -> Tensor:
        """It may leave out work for the rows that are not wanted."""


class Mixer(Protocol):
    """The part of a layer that looks at other tokens."""

    state: PagedState
    working_width: int

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: FeedForward


@dataclass(frozen=True)
class Stack:
    layers: list[Layer]
    final_norm: RMSNorm
    scale: float = 1.0  # of what each block adds to the stream

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        update, scale = None, self.scale  # each norm first adds the last block's output
        for layer in self.layers:
            update = layer.mixer(layer.mixer_norm(stream, update, scale), batch)
            wanted = batch.wanted if layer is self.layers[-1] else None  # no cache depends on it
            update = layer.feed_forward(layer.feed_forward_norm(stream, update, scale), wanted)
        return self.final_norm(stream, update, scale)

    @property
    def working_width(self) -> int:
        parts = [part for layer in self.layers for part in (layer.mixer, layer.feed_forward)]
        return 5 * self.final_norm.weight.length + sum({part.working_width for part in parts})


@dataclass(frozen=True)
class Predictor:
    """A multi-token prediction layer. From hidden state t and token t + 1, it foresees t + 2."""

    prefix: str  # of its tensors
    embedding_norm: RMSNorm
    hidden_norm: RMSNorm
    projection: Linear
    stack: Stack


@dataclass(frozen=True, kw_only=True)
class Decoder:
    ops: Ops
    parameters: Parameters
    embedding: MatrixParameter
    rotary: Rotary
    stack: Stack
    head: MatrixParameter
    context: int  # the longest sequence that it was trained for
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    predictor: Predictor | None = None

    @property
    def vocab_size(self) -> int:
        return self.head.shape[0]

    @property
    def stacks(self) -> list[Stack]:
        return [self.stack, self.predictor.stack] if self.predictor else [self.stack]

    @property
    def states(self) -> list[PagedState]:
        return [layer.mixer.state for stack in self.stacks for layer in stack.layers]

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of every token: [rows, hidden]."""
        return self.stack(self._embed(batch), batch)

    def predict(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The same one token further on. In the batch, each row has its next token."""
        mtp = self.predictor
        assert mtp
        both = self.ops.concat(mtp.embedding_norm(self._embed(batch)), mtp.hidden_norm(hidden))
        return mtp.stack(mtp.projection(both), batch)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.ops.linear(hidden, [self.head.value])
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale)

    def _embed(self, batch: Batch) -> Tensor:
        return self.ops.embed(batch.tokens, self.embedding.value, self.embedding_scale)
