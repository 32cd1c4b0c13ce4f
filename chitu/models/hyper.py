"""Layers on a residual of several streams, which hyper-connections mix around each block."""

from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from chitu.layers.linear import Linear
from chitu.layers.norm import WeightlessNorm
from chitu.models.base import Stack
from chitu.ops.interface import Batch, Ops
from chitu.weights.parameters import Parameters


@dataclass(frozen=True)
class Streams:
    ops: Ops
    count: int
    norm: WeightlessNorm  # of them all, side by side
    eps: float
    rounds: int  # of Sinkhorn's iteration


class Connection:
    def __init__(
        self, streams: Streams, parameters: Parameters, name: str, *, last: bool = False
    ) -> None:
        """The `last` one has no block, and only makes one stream of them."""
        self.streams, n = streams, streams.count
        count = n if last else n * (2 + n)
        matrix = parameters.bare_matrix(f"{name}_fn", count, len(streams.norm.ones), "router")
        self.logits = Linear(streams.ops, matrix)
        self.scales = parameters.vector(f"{name}_scale", 1 if last else 3)
        self.offsets = parameters.vector(f"{name}_base", count)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """A block's input, and the weights that mix its output in. x: [rows, streams, hidden]."""
        s = self.streams
        logits = self.logits(s.norm(x.flatten(1)))
        weights = s.ops.hyper_connection(
            logits, self.scales.value, self.offsets.value, s.count, s.eps, s.rounds
        )
        return s.ops.mix(x, weights[:, :1])[:, 0], weights[:, 1:]


@dataclass(frozen=True, kw_only=True)
class HyperStack(Stack):
    """Its last output is the hidden state and then the streams, which an MTP layer goes on from."""

    streams: int
    connections: list[tuple[Connection, Connection]]  # of each layer's two blocks
    final_connection: Connection | None

    @property
    def width(self) -> int:
        return self.streams * self.hidden

    @property
    def output_width(self) -> int:
        return self.width + self.hidden if self.final_norm else self.width

    def enter(self, embedding: Tensor) -> Tensor:
        return reduce(self.ops.concat, [embedding] * self.streams)

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        streams: Tensor = stream.unflatten(1, (self.streams, -1))
        batches = self.feed_forward_batches(batch)
        for layer, (first, second), needed in zip(
            self.layers, self.connections, batches, strict=True
        ):
            x, weights = first(streams)
            streams = self.ops.mix(streams, weights, layer.mixer(layer.mixer_norm(x), batch))
            x, weights = second(streams)
            update = layer.feed_forward(layer.feed_forward_norm(x), needed)
            streams = self.ops.mix(streams, weights, update)
        if not (self.final_norm and self.final_connection):
            return streams.flatten(1)
        hidden = self.final_norm(self.final_connection(streams)[0])
        return self.ops.concat(hidden, streams.flatten(1))
