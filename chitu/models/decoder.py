"""The skeleton of every model: an embedding, layers on a residual stream, and a head."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from chitu.distributed.ranks import Ranks
from chitu.layers.linear import Linear
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.layers.vocabulary import Embedding, Head
from chitu.ops.interface import Batch, Heads, Ops
from chitu.protocol.state import PagedState
from chitu.weights.parameters import Parameters


class FeedForward(Protocol):
    working_width: int  # values that it holds for a token at once, at most

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """It may leave out work for the rows that are not wanted."""


class Mixer(Protocol):
    """The part of a layer that looks at other tokens."""

    heads: Heads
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
    ops: Ops
    layers: list[Layer]
    final_norm: RMSNorm | None  # None: the stream goes on to another stage
    scale: float = 1.0  # of what each block adds to the stream

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        update, scale = None, self.scale  # each norm first adds the last block's output
        every_row = replace(batch, wanted=batch.real)  # what a later layer caches depends on all
        for layer in self.layers:
            update = layer.mixer(layer.mixer_norm(stream, update, scale), batch)
            last = self.final_norm and layer is self.layers[-1]
            x = layer.feed_forward_norm(stream, update, scale)
            update = layer.feed_forward(x, batch if last else every_row)
        if self.final_norm:
            return self.final_norm(stream, update, scale)
        assert update is not None
        self.ops.add(update, stream, scale)
        return stream

    @property
    def working_width(self) -> int:
        parts = [part for layer in self.layers for part in (layer.mixer, layer.feed_forward)]
        hidden = self.layers[0].mixer_norm.weight.length
        return 5 * hidden + sum({part.working_width for part in parts})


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
    """One rank's part of a model."""

    ops: Ops
    ranks: Ranks
    parameters: Parameters
    embedding: Embedding | None  # on the first stage, and wherever the MTP layer is
    rotary: Rotary
    stack: Stack
    head: Head | None  # on the last stage
    vocab_size: int
    hidden_size: int
    has_experts: bool  # on any stage
    context: int  # the longest sequence that it was trained for
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    lookahead: int = 0  # 1 if the last stage has the predictor
    predictor: Predictor | None = None

    @property
    def stacks(self) -> list[Stack]:
        return [self.stack, self.predictor.stack] if self.predictor else [self.stack]

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for stack in self.stacks for layer in stack.layers]

    @property
    def states(self) -> list[PagedState]:
        return [mixer.state for mixer in self.mixers]

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of every token: [rows, hidden]. Earlier stages pass theirs on."""
        stages = self.ranks.group("pp")
        if stages.index == 0:
            stream = self._embed(batch)
        else:
            stream = self.ops.empty((len(batch.tokens), self.hidden_size))
            self.ops.on_host(stages.receive_from_previous, stream)
        stream = self.stack(stream, batch)
        if not self.head:
            self.ops.on_host(stages.send_to_next, stream)
        return stream

    def predict(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The same one token further on. In the batch, each row has its next token."""
        mtp = self.predictor
        assert mtp
        both = self.ops.concat(mtp.embedding_norm(self._embed(batch)), mtp.hidden_norm(hidden))
        return mtp.stack(mtp.projection(both), batch)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        logits = self.head(hidden).float()
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale)

    def _embed(self, batch: Batch) -> Tensor:
        assert self.embedding
        return self.embedding(batch.tokens, self.embedding_scale)
