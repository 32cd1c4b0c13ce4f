"""Gives a step what its images add: their embeddings, and their effect on positions and attention.

The scheduler says which of the tower's layers each step runs, and which embeddings to drop.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.models.towers import Tower
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.types import ImageInputs
from chitu.protocol.messages import Image, Request
from chitu.protocol.step import ImageKey, Step, StepFuture, StepRunner, TowerWork
from chitu.runner.graph import Graph


class ImageRunner:
    """A Graph around another. Only the first pipeline stage's tower need be loaded."""

    def __init__(self, model: Decoder, tower: Tower, graph: Graph, dtype: torch.dtype) -> None:
        self._tower, self._graph, self._dtype = tower, graph, dtype
        self._embeds = model.ranks.group("pp").index == 0
        self._device = model.ops.device
        self._requests: dict[int, Request] = {}  # with images, by slot
        self._offsets: dict[int, NDArray[np.int32]] = {}  # likewise: see `rotary_offsets`
        self._work: list[tuple[ImageKey, Image, TowerWork]] = []  # of the current step
        self._reading: dict[ImageKey, Iterator[Tensor | None]] = {}
        self._features: dict[ImageKey, Tensor] = {}
        self._axes = None
        if tower.mrope_section:
            self._axes = _axes(tower.mrope_section, model.rotaries[0].width // 2)

    def around(self, runner: StepRunner) -> StepRunner:
        def run(step: Step) -> StepFuture:
            new = {each.slot: each.request for each in step.new_requests}
            # A request that was preempted to make room for this step may have work in it.
            self._work = [
                _resolved(new.get(work.slot) or self._requests[work.slot], work)
                for work in step.tower
            ]
            for slot in (*step.released, *new):
                self._requests.pop(slot, None)
                self._offsets.pop(slot, None)
            for key in step.dropped_images:
                self._reading.pop(key, None)
                self._features.pop(key, None)
            seeing = {slot: request for slot, request in new.items() if request.images}
            self._requests |= seeing
            for slot, request in seeing.items() if self._axes is not None else ():
                self._offsets[slot] = rotary_offsets(request, self._tower.spec.cell)
            return runner(step)

        return run

    def run(self, spans: Sequence[Span], *args: Any, **options: Any) -> Tensor:
        """As GraphRunner's. The tower runs here, so that it counts in the step's time."""
        for key, image, work in self._work if self._embeds else ():
            self._read(key, image, work)
        if not self._requests:
            return self._graph.run(spans, *args, **options)
        rows, features, metadata = [], [], []
        for slot, image, own, within in self._parts(spans):
            rows.append(own)
            span = Span(slot, image.start + within.start, own.stop - own.start)
            metadata.append(AttentionMetadata(recorded=False))
            metadata[-1].refill([span], span.rows)
            if self._embeds:
                features.append(self._features[_key(self._requests[slot], image)][:, within])
        shifts = channels = None
        if self._axes is not None:
            offsets = np.concatenate([_NO_ROWS, *map(self._offsets_of, spans)], axis=1)
            shifts = offsets[0]
            if rows:
                channels = self._device.upload((offsets - shifts)[self._axes].T.astype(np.int64))
        images = None
        if rows:
            images = ImageInputs(rows, features, self._tower.spec.bidirectional, channels, metadata)
        return self._graph.run(spans, *args, **options, images=images, rotary_shifts=shifts)

    def _parts(self, spans: Sequence[Span]) -> Iterator[tuple[int, Image, slice, slice]]:
        """Each image in the step, with its slot, its rows, and which of its tokens they are."""
        row = 0
        for slot, start, rows, _ in spans:
            for image in self._requests[slot].images if slot in self._requests else ():
                first, end = max(start, image.start), min(start + rows, image.end)
                if first < end:
                    own = slice(row + first - start, row + end - start)
                    yield slot, image, own, slice(first - image.start, end - image.start)
            row += rows

    def _offsets_of(self, span: Span) -> NDArray[np.int32]:
        if (offsets := self._offsets.get(span.slot)) is None:
            return np.zeros((3, span.rows), np.int32)
        return offsets.take(np.arange(span.start, span.start + span.rows), axis=1, mode="clip")

    def _read(self, key: ImageKey, image: Image, work: TowerWork) -> None:
        if not work.start:
            self._reading[key] = self._tower(self._device.upload(_pixels(image)), self._dtype)
        for _ in range(work.start, work.end):
            next(self._reading[key])
        if work.end == self._tower.encoder.depth:
            [features] = self._reading.pop(key)
            assert features is not None
            self._features[key] = features


def _key(request: Request, image: Image) -> ImageKey:
    return request.extra_keys, image.digest


def _resolved(request: Request, work: TowerWork) -> tuple[ImageKey, Image, TowerWork]:
    image = request.images[work.image]
    return _key(request, image), image, work


_NO_ROWS = np.zeros((3, 0), np.int32)


def rotary_offsets(request: Request, cell: int) -> NDArray[np.int32]:
    """[time, height and width; positions]: what is added to a position to give its rotary ones.

    An image takes as many positions as its longer side. The last column is for all that follows.
    """
    offsets, shift = np.zeros((3, request.images[-1].end + 1), np.int32), 0
    for image in request.images:
        index, columns = np.arange(image.length), image.width // cell
        places = np.stack([0 * index, index // columns, index % columns])
        offsets[:, image.start : image.end] = shift + places - index
        shift += max(image.height, image.width) // cell - image.length
        offsets[:, image.end :] = shift
    return offsets


def _axes(section: tuple[int, int, int], pairs: int) -> NDArray[np.intp]:
    """The axis of each column of a rotary table. They take turns, until one has had its share."""
    axes = np.zeros(pairs, np.intp)
    for axis in (1, 2):
        axes[axis : 3 * section[axis] : 3] = axis
    return np.tile(axes, 2)


def _pixels(image: Image) -> NDArray[np.float32]:
    codes = np.frombuffer(image.pixels, np.uint8).reshape(3, image.height, image.width)
    levels = np.frombuffer(image.levels, np.float32).reshape(3, 256)
    return np.stack([own[each] for own, each in zip(levels, codes, strict=True)])
