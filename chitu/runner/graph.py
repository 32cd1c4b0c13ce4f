"""Runs a forward pass from static input buffers, eagerly or by replaying a recorded graph."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.types import Batch, DPMetadata, ImageInputs, PagedCache, Replay

# The inputs of a padding row: token, position, slot, whether its output is wanted, and is real.
_PADDING = np.array([[0], [0], [-1], [0], [0]], np.int32)
# A step with prompt tokens takes a graph only if launching its kernels would outlast running them.
_PROMPT_GRAPH_SPANS = 64
_PROMPT_GRAPH_PAIRS = 1 << 21  # of a query and a key; a span has at least a tile of queries
_TILE_ROWS = 32

_Graph = tuple[AttentionMetadata, Replay]


class InputPatch(NamedTuple):
    """Inputs that only the device has, because the host has not read the last samples yet."""

    rows: Tensor
    tokens: Tensor
    shifts: Tensor | None = None  # are added to the rows' positions


class Graph(Protocol):
    """A GraphRunner, or what chooses among several."""

    @property
    def run(self) -> Callable[..., Tensor]: ...


class GraphRunner:
    def __init__(
        self,
        model: Decoder,
        forward: Callable[[Batch], Tensor],
        caches: Mapping[str, PagedCache],
        max_rows: int,
        buckets: Sequence[int],
        prompt_buckets: Collection[int] = (),
        *,
        shifts_rotary: bool = False,
    ) -> None:
        """Records a graph for each row count in `buckets`. A step uses the smallest that fits.

        Where ops pad, a step with prompt tokens takes one of `prompt_buckets`.
        `shifts_rotary` says that `run` may be given `rotary_shifts`.
        """
        self._ops, self._forward, self._caches = model.ops, forward, caches
        self._dp_group, self._dp_metadata = model.ranks.group("dp"), DPMetadata()
        self._inputs = model.ops.device.zeros((len(_PADDING), max_rows), torch.int32)
        self._rotary_positions = torch.zeros_like(self._inputs[1]) if shifts_rotary else None
        self._eager_metadata = AttentionMetadata(recorded=False)
        self._buckets = {False: sorted(buckets), True: sorted(prompt_buckets)}
        kinds = [(rows, prompts) for prompts, sizes in self._buckets.items() for rows in sizes]
        # Graphs share one memory pool, so an output that must outlast a replay is kept outside it.
        output_rows = max(kinds)[0] if kinds and model.ops.pads else 0
        self._output = model.ops.empty((output_rows, model.output_width))
        # The largest comes first, so that the others can reuse its memory.
        self._graphs = {kind: self._record(*kind) for kind in sorted(kinds, reverse=True)}

    def run(
        self,
        spans: Sequence[Span],
        tokens: Sequence[NDArray[np.int32] | list[int]],
        first_outputs: Sequence[int] | None = None,
        patch: InputPatch | None = None,
        *,
        has_prefill: bool,
        images: ImageInputs | None = None,
        rotary_shifts: NDArray[np.int32] | None = None,
    ) -> Tensor:
        """Returns [rows, width], valid until the next run. Idle data-parallel ranks must run too.

        `tokens` and `first_outputs` have an entry for each span. The output of a position before
        the span's first output may be left uncomputed. `rotary_shifts` has what is added to each
        row's position for its rotation. A step with images is not replayed.
        """
        rows, pads = sum(span.rows for span in spans), self._ops.pads
        dp_rows = self._dp_group.all_gather_int(rows)
        prompts = pads and has_prefill
        buckets = self._buckets[prompts]
        bucket = bisect_left(buckets, max(dp_rows))
        metadata, replay = self._eager_metadata, None
        if bucket < len(buckets) and not images and (not prompts or _is_light(spans)):
            metadata, replay = self._graphs[buckets[bucket], prompts]
            if pads:
                dp_rows = [buckets[bucket]] * len(dp_rows)
        padded_rows = dp_rows[self._dp_group.index]
        self._write_inputs(padded_rows, spans, tokens, first_outputs or [0] * len(spans), patch)
        if self._rotary_positions is not None:
            self._rotary_positions[:rows] = self._inputs[1, :rows]
            if rotary_shifts is not None:
                self._rotary_positions[:rows] += self._ops.device.upload(rotary_shifts)
        metadata.refill(spans, padded_rows)
        self._dp_metadata.rows, self._dp_metadata.has_prefill = dp_rows, has_prefill
        return replay(rows) if replay else self._forward(self._batch(rows, metadata, images))

    def _record(self, rows: int, prompts: bool) -> _Graph:
        metadata = AttentionMetadata(recorded=True, prefill_spans=prompts * _PROMPT_GRAPH_SPANS)

        def forward() -> Tensor:
            y = self._forward(self._batch(rows, metadata))
            return self._output[:rows].copy_(y) if self._ops.pads else y

        self._write_inputs(rows, [], [], [], None)
        metadata.refill([], rows)
        self._dp_metadata.rows = [rows] * self._dp_group.size
        self._dp_metadata.has_prefill = prompts
        return metadata, self._ops.record(forward)

    def _batch(
        self, rows: int, metadata: AttentionMetadata, images: ImageInputs | None = None
    ) -> Batch:
        tokens, positions, slots, wanted, real = self._inputs[:, :rows]
        return Batch(
            tokens,
            positions,
            slots,
            self._caches,
            wanted,
            real,
            self._dp_metadata,
            metadata,
            rotary_positions=None
            if self._rotary_positions is None
            else self._rotary_positions[:rows],
            images=images,
        )

    def _write_inputs(
        self,
        padded_rows: int,
        spans: Sequence[Span],
        span_tokens: Sequence[NDArray[np.int32] | list[int]],
        first_outputs: Sequence[int],
        patch: InputPatch | None,
    ) -> None:
        tokens, positions, slots, wanted, real = inputs = _PADDING.repeat(padded_rows, 1)
        end = 0
        for span, own, first_output in zip(spans, span_tokens, first_outputs, strict=True):
            rows = slice(end, end := end + span.rows)
            tokens[rows], slots[rows] = own, span.slot
            positions[rows] = np.arange(span.start, span.start + span.rows)
            wanted[rows] = positions[rows] >= first_output
        real[:end] = 1
        self._inputs[:, :padded_rows] = self._ops.device.upload(inputs)
        if patch:
            self._inputs[0, patch.rows] = patch.tokens
            if patch.shifts is not None:
                self._inputs[1, patch.rows] += patch.shifts


def _is_light(spans: Sequence[Span]) -> bool:
    pairs = sum(max(span.rows, _TILE_ROWS) * (span.start + span.rows) for span in spans)
    return len(spans) <= _PROMPT_GRAPH_SPANS and pairs <= _PROMPT_GRAPH_PAIRS
