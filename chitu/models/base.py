"""The skeleton of every model: an embedding, blocks on a residual stream, and an LM head."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from chitu.distributed.group import Ranks
from chitu.layers.blocks import Block, Mixer, Residual
from chitu.layers.linear import Embedding, LMHead
from chitu.layers.norm import Norm
from chitu.layers.pooler import Pooler
from chitu.layers.rotary import Rotary
from chitu.ops.reference import Ops
from chitu.ops.types import Batch
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters
from chitu.weights.tensors import Stored


@dataclass(frozen=True)
class LayerStack:
    """The blocks of one pipeline stage."""

    ops: Ops
    layers: Sequence[Block]
    final_norm: Norm | None  # None: the residual stream goes on to the next stage
    width: int  # of the residual stream

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        h, every_row = self.residual(stream, batch), replace(batch, wanted=batch.real)
        # A block may skip rows only if no later one caches state for them all.
        caching = [i for i, block in enumerate(self.layers) if block.mixer and block.mixer.states]
        first_to_skip = max(caching, default=0) if self.final_norm else len(self.layers)
        for i, block in enumerate(self.layers):
            block(h, every_row if i < first_to_skip else batch)
            for rows, features in _image_features(batch):
                if i + 1 < len(features):
                    self.ops.add(features[i + 1], into=h.value()[rows])
        return self.output(h)

    def residual(self, stream: Tensor, batch: Batch) -> Residual:
        return Residual(self.ops, stream)

    def input(self, embedding: Tensor) -> Tensor:
        """The residual stream before the model's first block."""
        return embedding

    def output(self, h: Residual) -> Tensor:
        return h.normed(self.final_norm) if self.final_norm else h.value()

    @property
    def output_width(self) -> int:
        return self.width

    @property
    def working_width(self) -> int:
        """Activations held for a token at once, at most. Layers of one shape reuse buffers."""
        parts = [part for block in self.layers for part in (block.mixer, block.mlp) if part]
        return 5 * self.width + sum({part.working_width for part in parts})


@dataclass(frozen=True)
class MTP:
    """A multi-token prediction layer. From hidden state t and token t + 1, it predicts t + 2."""

    prefix: str  # of its tensors
    project: Callable[[Tensor, Tensor], Tensor]  # (embedding, hidden state) -> residual stream
    stack: LayerStack


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """One rank's part of a model. It ends in an LM head, or if it embeds or scores, a pooler."""

    ops: Ops
    ranks: Ranks
    parameters: Parameters
    embedding: Embedding | None  # on the first stage, and wherever the MTP layer is
    position_embedding: Embedding | None
    rotaries: list[Rotary]
    stack: LayerStack
    head: LMHead | None  # on the last stage
    vocab_size: int
    hidden_size: int
    has_experts: bool  # on any stage
    context: int  # the longest sequence that it was trained for
    pooler: Pooler | None = None
    segment_embedding: Embedding | None = None
    has_pairs: bool = False  # the second text of a pair has a segment of its own
    embedding_norm: Norm | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    lookahead: int = 0  # 1 if the last stage has an MTP layer
    mtp: MTP | None = None
    snapshots: bool = False  # some stage has recurrent state, of which a page keeps the latest
    adapt: Callable[[Stored], Stored] = dict  # gives a checkpoint's tensors their declared form

    def forward(self, batch: Batch) -> Tensor:
        """Each row's output, which starts with its hidden state. Earlier stages send theirs on."""
        pp = self.ranks.group("pp")
        if pp.index == 0:
            stream = self.stack.input(self._embed(batch))
        else:
            stream = self.ops.empty((len(batch.tokens), self.stack.width))
            self.ops.on_host(pp.receive_from_previous, stream)
        stream = self.stack(stream, batch)
        if not (self.head or self.pooler):
            self.ops.on_host(pp.send_to_next, stream)
        return stream

    def forward_mtp(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Runs the MTP layer on `forward`'s output. In the batch, each row has its next token."""
        mtp = self.mtp
        assert mtp
        return mtp.stack(mtp.project(self._embed(batch), hidden), batch)

    def share_weights(self, loaded: "Decoder") -> None:
        """Takes the weights and rotary tables of a model that was built in the same way."""
        own, theirs = self.parameters, loaded.parameters
        for vector, source in zip(own.vectors, theirs.vectors, strict=True):
            vector.host_value, vector.value = source.host_value, source.value
        for matrix, original in zip(own.matrices, theirs.matrices, strict=True):
            matrix.value = original.value
        for rotary, tabulated in zip(self.rotaries, loaded.rotaries, strict=True):
            rotary.table = tabulated.table

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.head
        logits = self.head(hidden[:, : self.hidden_size].contiguous()).float()
        if self.logit_scale != 1:
            logits.mul_(self.logit_scale)
        if cap := self.logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits

    @property
    def output_width(self) -> int:
        return self.stack.output_width

    @property
    def ropes(self) -> str:
        """A digest of the rotary scaling, which may depend on the served context."""
        return f"{zlib.crc32(repr([rotary.rope for rotary in self.rotaries]).encode()):08x}"

    @property
    def stacks(self) -> list[LayerStack]:
        return [self.stack, self.mtp.stack] if self.mtp else [self.stack]

    @property
    def mixers(self) -> list[Mixer]:
        return [block.mixer for stack in self.stacks for block in stack.layers if block.mixer]

    @property
    def states(self) -> list[PagedState]:
        return [state for mixer in self.mixers for state in mixer.states]

    def _embed(self, batch: Batch) -> Tensor:
        assert self.embedding
        x = self.embedding(batch.tokens, self.embedding_scale)
        for rows, features in _image_features(batch):
            x[rows] = features[0]
        if self.position_embedding:
            self.ops.add(self.position_embedding(batch.positions), into=x)
        if self.segment_embedding:
            assert batch.segments is not None
            self.ops.add(self.segment_embedding(batch.segments), into=x)
        return self.embedding_norm(x) if self.embedding_norm else x


def _image_features(batch: Batch) -> list[tuple[slice, Tensor]]:
    """None after the first stage."""
    return list(zip(batch.images.rows, batch.images.features, strict=False)) if batch.images else []


def language_model_only(stored: Stored) -> Stored:
    """An `adapt` for checkpoints in LLaVA's layout, old or new. Their towers go unread."""
    return {
        re.sub(r"^language_model\.|(?<=^model\.)language_model\.", "", name): tensor
        for name, tensor in stored.items()
        if not re.match(r"(model\.)?(\w+_tower|multi_modal_projector|embed_(vision|audio))\.", name)
    }
