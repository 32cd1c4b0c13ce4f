"""Runs a step of whole texts, packed with no padding, and gives each one's vector or score."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from chitu.models.base import Decoder
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.device import DeviceEvent
from chitu.ops.transposed_keys import can_transpose
from chitu.ops.types import Batch, PagedCache
from chitu.protocol.cache import CacheLayout
from chitu.protocol.messages import Pooling, Request
from chitu.protocol.step import Step, StepFuture, StepResult
from chitu.runner.profiler import Profiler

_NOT_FINITE = "the model gave values that are not finite; if dtype is float16, use bfloat16"


class PoolingRunner:
    """A layer's keys and values are of no use after it, so all layers write to the same pages."""

    def __init__(
        self,
        model: Decoder,
        layout: CacheLayout,
        cache_dtype: torch.dtype,
        profiler: Profiler,
        *,
        max_rows: int,
        max_texts: int,
        recorded: bool,
    ) -> None:
        assert model.pooler
        self._model, self._pooler, self._profiler = model, model.pooler, profiler
        self._device = device = model.ops.device
        [group], self._page_size = layout.groups, layout.page_size
        self._host_table = np.zeros((max_texts, group.max_per_request), np.int32)
        self._table = device.zeros(self._host_table.shape, torch.int32)
        pages = {
            (heads, width): device.zeros((group.pages, heads, layout.page_size, width), cache_dtype)
            for heads, width in {state.shape for state in model.states}
        }
        self._caches = {}
        for state in model.states:
            data, size = pages[state.shape[0], state.shape[1]], layout.page_size
            transposed = model.ops.transposes_keys and can_transpose(state, size, cache_dtype)
            self._caches[state.name] = PagedCache(
                data, self._table, self._host_table, transposed=transposed
            )
        self._inputs = device.zeros((4, max_rows), torch.int32)
        self._metadata = AttentionMetadata(recorded=False)
        self._replay = model.ops.record(lambda: self._forward(max_rows)) if recorded else None

    def __call__(self, step: Step) -> StepFuture:
        requests, rows = [new.request for new in step.new_requests], sum(step.counts)
        with self._profiler.step(step):
            self._write_inputs(requests, rows)
            hidden = self._replay(rows) if self._replay else self._forward(rows)
            pooled = [
                self._pooler(hidden[end - count : end], (request.pooling or Pooling()).skip)
                for request, count, end in zip(
                    requests, step.counts, accumulate(step.counts), strict=True
                )
            ]
            return _Pooled(self._device.download(torch.cat(pooled)), self._device.record_event())

    def _forward(self, rows: int) -> Tensor:
        tokens, positions, slots, segments = self._inputs[:, :rows]
        batch = Batch(
            tokens, positions, slots, self._caches, attn_metadata=self._metadata, segments=segments
        )
        return self._model.forward(batch)

    def _write_inputs(self, requests: list[Request], rows: int) -> None:
        tokens, positions, slots, segments = inputs = np.zeros((4, rows), np.int32)
        end = page = 0
        for slot, request in enumerate(requests):
            count, second = len(request.prompt), (request.pooling or Pooling()).second
            own, pages = slice(end, end := end + count), -(-count // self._page_size)
            tokens[own], positions[own], slots[own] = request.prompt, np.arange(count), slot
            if second and self._model.has_pairs:
                segments[own][second:] = 1
            self._host_table[slot, :pages] = np.arange(page, page := page + pages)
        self._inputs[:, :rows] = self._device.upload(inputs)
        self._table[: len(requests)] = self._device.upload(self._host_table[: len(requests)].copy())
        spans = [Span(slot, 0, len(request.prompt)) for slot, request in enumerate(requests)]
        self._metadata.refill(spans, rows)


@dataclass(frozen=True)
class _Pooled:
    vectors: Tensor  # on the host, once the event has completed
    event: DeviceEvent

    def done(self) -> bool:
        return self.event.query()

    def result(self) -> StepResult:
        self.event.synchronize()
        result = StepResult()
        for slot, vector in enumerate(self.vectors.numpy()):
            if np.isfinite(vector).all():
                result.pooled[slot] = vector.astype("<f4").tobytes()
            else:
                result.errors[slot] = _NOT_FINITE
        return result
