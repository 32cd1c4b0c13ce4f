"""Drafts from the model's MTP layer. They are made on the device, before the host sees a token."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.interface import PagedCache
from chitu.runner.flight import Ahead
from chitu.runner.graph import GraphRunner, Patch, Piece
from chitu.runner.sampler import guess
from chitu.runner.state import Span

NO_DRAFT = -2  # equals no sample


class MtpDrafter:
    """Runs the MTP layer over all that the model computes, and then on its own output.

    The rows of rejected drafts, and its own, stay in its cache only until the true ones come.
    """

    def __init__(
        self,
        model: Decoder,
        caches: Mapping[str, PagedCache],
        max_rows: int,
        buckets: Sequence[int],
        drafts: int,
    ) -> None:
        self._model, self._device, self._drafts = model, model.ops.device, drafts
        self._input = hidden = self._device.zeros((max_rows, model.output_width), model.ops.dtype)
        self._graph = GraphRunner(
            model,
            lambda batch: model.predict(batch, hidden[: len(batch.tokens)]),
            caches,
            max_rows,
            buckets,
        )

    def draft(self, spans: Sequence[Span], hidden: Tensor, samples: Tensor, reading: bool) -> Ahead:
        """`samples` has one for each of the spans' sampled rows."""
        model, upload = self._model, self._device.upload
        rows = upload(np.array([row for span in spans for row in span.sampled_rows], np.int64))
        known = samples.clamp(min=0)
        self._input[: len(hidden)] = hidden
        pieces = [span.piece(wanted_from=span.slot.length - 1, ahead=1) for span in spans]
        output = self._graph.run(pieces, Patch(rows, known), reading=reading)

        spans = [span for span in spans if span.samples]
        accepted, last = self._accept(spans, samples)
        # The host must know the counts, so it leaves room for every draft to be accepted.
        counts = [min(self._drafts, span.slot.room(span.end + 1)) for span in spans]
        order = sorted(range(len(spans)), key=lambda i: -counts[i])
        ranked = upload(np.array(order, np.int64))
        accepted, last, slots = accepted[ranked], last[ranked], [spans[i].slot for i in order]
        deepest = max(model.ranks.group("dp").tell(max(counts, default=0)))
        tokens, hidden = known[last, None].repeat(1, 1 + deepest), output[rows[last]]
        for ahead in range(deepest):
            n = sum(count > ahead for count in counts)
            if ahead:
                self._input[:n] = hidden[:n]
                pieces = [
                    Piece(s.number, s.length + ahead - 1, [0], unsure=True) for s in slots[:n]
                ]
                patch = Patch(upload(np.arange(n)), tokens[:n, ahead], accepted[:n])
                hidden = self._graph.run(pieces, patch, reading=False)
            logits = model.logits(hidden[:n])
            tokens[:n, 1 + ahead] = guess(model.ops, logits, slots[:n], accepted[:n], ahead)
        return Ahead(slots, tokens, [counts[i] for i in order], accepted)

    def _accept(self, spans: Sequence[Span], samples: Tensor) -> tuple[Tensor, Tensor]:
        """How many drafts of each span equal their samples, and which sample is then its last."""
        counts = np.array([span.samples for span in spans], np.int64)
        drafts = np.full((len(spans), counts.max(initial=1)), NO_DRAFT, np.int32)
        for row, span in zip(drafts, spans, strict=True):
            row[: span.samples - 1] = span.slot.buffer[span.slot.length : span.end]
        places = (counts.cumsum() - counts)[:, None] + np.arange(drafts.shape[1])
        index = self._device.upload(places.clip(max=len(samples) - 1))
        right = samples[index] == self._device.upload(drafts)
        accepted = right.cumprod(1).sum(1, dtype=torch.int32)
        return accepted, index[:, 0] + accepted
