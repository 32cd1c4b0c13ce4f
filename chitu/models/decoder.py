"""The skeleton of every model: an embedding, layers on a residual stream, and a head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Ops
from chitu.protocol.state import PagedState
from chitu.weights.parameters import MatrixParameter, Parameters


class Mixer(Protocol):
    """The part of a layer that looks at other tokens."""

    state: PagedState

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: RMSNorm
    mixer: Mixer
    feed_forward_norm: RMSNorm
    feed_forward: Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class Decoder:
    ops: Ops
    parameters: Parameters
    embedding: MatrixParameter
    rotary: Rotary
    layers: list[Layer]
    final_norm: RMSNorm
    head: MatrixParameter
    vocab_size: int
    context: int  # the longest sequence that it was trained for
    activation_width: int  # values that a token holds at once in a forward pass, at most

    @property
    def states(self) -> list[PagedState]:
        return [layer.mixer.state for layer in self.layers]

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of every token: [rows, hidden]."""
        stream = self.ops.embed(batch.tokens, self.embedding.value)
        update = None  # each norm first adds the last block's output to the stream
        for layer in self.layers:
            update = layer.mixer(layer.mixer_norm(stream, add=update), batch)
            update = layer.feed_forward(layer.feed_forward_norm(stream, add=update))
        return self.final_norm(stream, add=update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.linear(hidden, self.head.value)
