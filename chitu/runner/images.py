"""Gives a step what its images add: their embeddings, and their effect on positions and attention.

The tower runs when a step first reaches one of an image's tokens, so a cached image costs nothing.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chitu.models.base import Decoder
from chitu.models.towers import Tower
from chitu.ops.batch import Span
from chitu.ops.types import ImageInputs
from chitu.protocol.messages import Image, Request
from chitu.protocol.step import Step, StepFuture, StepRunner
from chitu.runner.graph import Graph

_Key = tuple[tuple[str, ...], bytes]  # a request's extra keys, and an image's digest


def kept_tokens(tower: Tower) -> int:
    """Whose embeddings are kept, as a cache hit stops short of an image's end if a page does."""
    return max(2 * tower.spec.max_tokens, 2048)


class ImageRunner:
    """A Graph around another. Only the first pipeline stage's tower need be loaded."""

    def __init__(
        self, model: Decoder, tower: Tower, graph: Graph, dtype: torch.dtype, *, caches: bool
    ) -> None:
        self._tower, self._graph, self._dtype = tower, graph, dtype
        self._embeds = model.ranks.group("pp").index == 0
        self._room = kept_tokens(tower) if caches else 0
        self._requests: dict[int, Request] = {}  # with images, by slot
        self._offsets: dict[int, NDArray[np.int32]] = {}  # likewise: see `rotary_offsets`
        self._recent: OrderedDict[_Key, Tensor] = OrderedDict()
        self._unfinished: dict[int, Tensor] = {}  # of the image in which a slot's last chunk ended
        self._axes = None
        if tower.mrope_section:
            self._axes = _axes(tower.mrope_section, model.rotaries[0].width // 2)

    def around(self, runner: StepRunner) -> StepRunner:
        def run(step: Step) -> StepFuture:
            for slot in (*step.released, *(new.slot for new in step.new_requests)):
                for by_slot in (self._requests, self._offsets, self._unfinished):
                    by_slot.pop(slot, None)
            for key in [key for key in self._recent if key[0][0] in step.flushed]:
                del self._recent[key]
            for new in step.new_requests:
                if new.request.images:
                    self._requests[new.slot] = new.request
                    if self._axes is not None:
                        self._offsets[new.slot] = rotary_offsets(new.request, self._tower.spec.cell)
            return runner(step)

        return run

    def run(self, spans: Sequence[Span], *args: Any, **options: Any) -> Tensor:
        """As GraphRunner's."""
        if not self._requests:
            return self._graph.run(spans, *args, **options)
        rows, features = [], []
        for slot, image, own, within in self._parts(spans):
            rows.append(own)
            if self._embeds:
                features.append(self._features(slot, image, within))
        shifts = channels = None
        if self._axes is not None:
            offsets = np.concatenate([_NO_ROWS, *map(self._offsets_of, spans)], axis=1)
            shifts = offsets[0]
            if rows:
                channels = torch.from_numpy((offsets - shifts)[self._axes].T.astype(np.int64))
        images = None
        if rows:
            images = ImageInputs(rows, features, self._tower.spec.bidirectional, channels)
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

    def _features(self, slot: int, image: Image, within: slice) -> Tensor:
        key = (self._requests[slot].extra_keys, image.digest)
        whole = self._unfinished.pop(slot, self._recent.pop(key, None))
        if whole is None:
            whole = self._tower(_pixels(image), self._dtype)
        if within.stop < image.length:
            self._unfinished[slot] = whole
        self._recent[key] = whole
        while sum(each.shape[1] for each in self._recent.values()) > self._room:
            self._recent.popitem(last=False)
        return whole[:, within]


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


def _pixels(image: Image) -> Tensor:
    codes = np.frombuffer(image.pixels, np.uint8).reshape(3, image.height, image.width)
    levels = np.frombuffer(image.levels, np.float32).reshape(3, 256)
    return torch.from_numpy(np.stack([own[each] for own, each in zip(levels, codes, strict=True)]))
