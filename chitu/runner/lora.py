"""Runs the steps that have LoRA adapters, on a twin of the model whose products add theirs.

A row names its adapter as it would an expert, so one grouped product serves all of a step's
adapters. A step with no adapter runs on the model itself, and costs nothing more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.batch import Span
from chitu.ops.reference import Ops
from chitu.ops.types import Activation, Matrix
from chitu.protocol.messages import Adapter, Request
from chitu.protocol.step import Step, StepFuture, StepResult, StepRunner
from chitu.runner.graph import Graph
from chitu.weights.lora import LoraWeights

_NONE = -1  # in place of an adapter's slot


class LoraOps:
    """Stands for `Ops`, and differs only in `linear`."""

    def __init__(self, ops: Ops, max_rows: int) -> None:
        self._ops = ops
        self.adapters: Mapping[Matrix, list[Matrix]] = {}  # each slot's A and B, by base matrix
        self.ids = ops.device.zeros((max_rows, 1), torch.int32).fill_(_NONE)  # each row's slot
        self._ones = ops.device.zeros((max_rows, 1), torch.float32).fill_(1)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[Any],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        ops, rows = self._ops, slice(len(x))
        if not any(matrix in self.adapters for matrix in matrices):
            return ops.linear(x, matrices, activation, limit, wanted)
        y = ops.linear(x, matrices, wanted=wanted)
        parts = y.split_with_sizes([matrix.outputs for matrix in matrices], 1)
        for matrix, part in zip(matrices, parts, strict=True):
            if pairs := self.adapters.get(matrix):
                routed = (self.ids[rows], self._ones[rows], pairs, range(len(pairs) // 2))
                ops.add(ops.experts(x, *routed, activation=None, gated=False), into=part)
        return ops.activate(y, activation, limit, gated=len(matrices) == 2) if activation else y


class LoraRunner:
    """Loads the adapters that the scheduler has given slots, and picks each step's graph."""

    def __init__(self, weights: LoraWeights, ops: LoraOps, plain: Graph, adapted: Graph) -> None:
        self._weights, self._ops, self._plain, self._adapted = weights, ops, plain, adapted
        self._loaded: dict[int, Adapter] = {}  # by adapter slot
        self._in_tower: dict[int, str | None] = {}  # likewise: see `LoraWeights.load`
        self._slots: dict[int, int] = {}  # each request's adapter slot, by its own slot
        self._errors: dict[int, str] = {}  # likewise, if its adapter could not be loaded

    def run(self, spans: Sequence[Span], *args: Any, **options: Any) -> Tensor:
        """As GraphRunner's."""
        ids = np.array([self._slots.get(span.slot, _NONE) for span in spans], np.int32)
        if not (ids != _NONE).any():
            return self._plain.run(spans, *args, **options)
        ids = ids.repeat([span.rows for span in spans])
        self._ops.ids[: len(ids), 0] = self._ops.device.upload(ids)
        self._ops.ids[len(ids) :] = _NONE
        return self._adapted.run(spans, *args, **options)

    def around(self, runner: StepRunner) -> StepRunner:
        def run(step: Step) -> StepFuture:
            for new in step.new_requests:
                self._slots.pop(new.slot, None)
                self._errors.pop(new.slot, None)
                if new.request.adapter:
                    self._begin(new.slot, new.adapter_slot, new.request)
            refusals = {slot: self._errors[slot] for slot in step.slots if slot in self._errors}
            return _Refusing(runner(step), refusals) if refusals else runner(step)

        return run

    def _begin(self, slot: int, adapter_slot: int, request: Request) -> None:
        adapter = request.adapter
        assert adapter
        try:
            if self._loaded.get(adapter_slot) != adapter:
                self._loaded.pop(adapter_slot, None)
                self._in_tower[adapter_slot] = self._weights.load(adapter_slot, adapter)
                self._loaded[adapter_slot] = adapter
            if request.images and (name := self._in_tower[adapter_slot]):
                raise ChituError(f"it takes no images, as chitu does not adapt a tower's {name}")
            self._slots[slot] = adapter_slot
        except (ChituError, OSError) as error:
            self._errors[slot] = f"The adapter can't be used: {error}."


@dataclass(frozen=True)
class _Refusing:
    future: StepFuture
    refusals: dict[int, str]

    def done(self) -> bool:
        return self.future.done()

    def result(self) -> StepResult:
        result = self.future.result()
        result.refusals |= self.refusals
        return result
