"""The skeleton of every model: an embedding, layers on a residual stream, and a head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor

from chitu.distributed.group import Ranks
from chitu.layers.linear import Embedding, Head
from chitu.layers.norm import RMSNorm
from chitu.layers.rotary import Rotary
from chitu.ops.interface import Batch, Heads, Ops
from chitu.protocol.cache import PagedState
from chitu.weights.files import Stored
from chitu.weights.parameters import Parameters


class FeedForward(Protocol):
    working_width: int  # values that it holds for a token at once, at most

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """It may leave out work for the rows that are not wanted."""


class Mixer(Protocol):
    """The part of a layer that looks at other tokens."""

    states: list[PagedState]
    working_width: int

    @property
    def heads(self) -> Heads | None:
        """Its shape, if it is plain attention."""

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

    @property
    def hidden(self) -> int:
        return self.layers[0].mixer_norm.weight.shape[0]

    @property
    def width(self) -> int:
        """Of the stream."""
        return self.hidden

    @property
    def output_width(self) -> int:
        return self.hidden

    def enter(self, embedding: Tensor) -> Tensor:
        return embedding

    def feed_forward_batches(self, batch: Batch) -> list[Batch]:
        """By layer. Only the model's last may skip rows: what a later one caches needs them all."""
        every_row = replace(batch, wanted=batch.real)
        return [every_row] * (len(self.layers) - 1) + [batch if self.final_norm else every_row]

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        update, scale = None, self.scale  # each norm first adds the last block's output
        for layer, needed in zip(self.layers, self.feed_forward_batches(batch), strict=True):
            update = layer.mixer(layer.mixer_norm(stream, update, scale), batch)
            x = layer.feed_forward_norm(stream, update, scale)
            update = layer.feed_forward(x, needed)
        if self.final_norm:
            return self.final_norm(stream, update, scale)
        assert update is not None
        self.ops.add(update, stream, scale)
        return stream

    @property
    def working_width(self) -> int:
        parts = [part for layer in self.layers for part in (layer.mixer, layer.feed_forward)]
        return 5 * self.width + sum({part.working_width for part in parts})


@dataclass(frozen=True)
class MTP:
    """A multi-token prediction layer. From hidden state t and token t + 1, it foresees t + 2."""

    prefix: str  # of its tensors
    join: Callable[[Tensor, Tensor], Tensor]  # an embedding and an output, into its stream
    stack: Stack


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """One rank's part of a model."""

    ops: Ops
    ranks: Ranks
    parameters: Parameters
    embedding: Embedding | None  # on the first stage, and wherever the MTP layer is
    rotaries: list[Rotary]
    stack: Stack
    head: Head | None  # on the last stage
    vocab_size: int
    hidden_size: int
    has_experts: bool  # on any stage
    context: int  # the longest sequence that it was trained for
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    lookahead: int = 0  # 1 if the last stage has the predictor
    predictor: MTP | None = None
    snapshots: bool = False  # some stage's pages keep only their latest entries
    adapt: Callable[[Stored], Stored] = dict  # gives a checkpoint's tensors their published names

    @property
    def output_width(self) -> int:
        return self.stack.output_width

    @property
    def stacks(self) -> list[Stack]:
        return [self.stack, self.predictor.stack] if self.predictor else [self.stack]

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for stack in self.stacks for layer in stack.layers]

    @property
    def states(self) -> list[PagedState]:
        return [state for mixer in self.mixers for state in mixer.states]

    def forward(self, batch: Batch) -> Tensor:
        """Each row's output, which starts with its hidden state. Earlier stages pass theirs on."""
        stages = self.ranks.group("pp")
        if stages.index == 0:
            stream = self.stack.enter(self._embed(batch))
        else:
            stream = self.ops.empty((len(batch.tokens), self.stack.width))
            self.ops.on_host(stages.receive_from_previous, stream)
        stream = self.stack(stream, batch)
        if not self.head:
            self.ops.on_host(stages.send_to_next, stream)
        return stream

    def predict(self, batch: Batch, hidden: Tensor) -> Tensor:
        """The same one token further on. In the batch, each row has its next token."""
        mtp = self.predictor
        assert mtp
        return mtp.stack(mtp.join(self._embed(batch), hidden), batch)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        logits = self.head(hidden[:, : self.hidden_size].contiguous()).float()
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale)

    def _embed(self, batch: Batch) -> Tensor:
        assert self.embedding
        return self.embedding(batch.tokens, self.embedding_scale)
