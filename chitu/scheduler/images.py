"""Decides when the vision tower runs, and which images' embeddings the runners keep.

The tower's layers are paid for from a step's token budget, so an image is like a long prompt.
It reads one image at a time, when a sequence's rows reach it, so a cached image costs nothing.
"""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from chitu.protocol.messages import Image
from chitu.protocol.step import ImageKey, Step, TowerWork
from chitu.scheduler.sequence import Sequence


class TowerCosts(NamedTuple):
    """What a scheduler must know of the vision tower. Its work is counted in prompt tokens."""

    layers: int
    per_token: float  # of an image, in one layer
    per_pair: float  # of its tokens, likewise
    held_tokens: int  # whose embeddings the running requests may hold at once
    cached_tokens: int  # whose embeddings may stay for later requests


NO_TOWER = TowerCosts(0, 0.0, 0.0, 0, 0)


class ImageScheduler:
    """Steps run in order, so it counts as done whatever it has scheduled."""

    def __init__(self, costs: TowerCosts) -> None:
        self._costs = costs
        self._ready: dict[ImageKey, int] = {}  # their tokens, least recently used first
        self._reading: dict[ImageKey, int] = {}  # the layers done. It has at most one
        self._held: dict[ImageKey, int] = {}  # the tokens of those that this step can't drop
        self._dropped: list[ImageKey] = []  # since the last step
        self._awaited = False  # a sequence was passed over in this step

    def begin_step(self, prefilling: list[Sequence]) -> None:
        """Holds each one's next image, and drops what there is no use or no room for."""
        self._held, self._awaited = {}, False
        for seq in prefilling:
            for _, key, image in _images_from(seq, seq.num_scheduled):
                if key in self._ready or key in self._reading:
                    self._held[key] = image.length
                break
        for key in self._reading.keys() - self._held.keys():
            self._drop(key)
        excess = sum(self._ready.values()) - self._costs.cached_tokens
        for key in [key for key in self._ready if key not in self._held] if excess > 0 else ():
            if excess > 0:
                excess -= self._ready[key]
                self._drop(key)

    def must_wait(self, seq: Sequence, start: int) -> bool:
        """Whether its row at `start` needs the tower while another sequence has it."""
        _, key, image = next(_images_from(seq, start), (0, None, None))
        if not (key and image and image.start <= start):
            return False
        waits = not (key in self._ready or key in self._reading or self._is_free(image))
        self._awaited |= waits
        return waits

    def work_left(self, seq: Sequence, start: int) -> int:
        """The tower's work for its rows from `start` on, in prompt tokens."""
        if seq.images_end <= start:
            return 0
        return sum(
            (self._costs.layers - self._reading.get(key, 0)) * self._layer_cost(image)
            for _, key, image in _images_from(seq, start)
            if key not in self._ready
        )

    def spend(self, chunks: dict[Sequence, int], now: float, step: Step) -> None:
        """Turns each one's share of the budget into the tower's layers, and the rows they allow."""
        for seq, share in list(chunks.items()):
            if seq.images_end > seq.num_scheduled:
                seq.served, chunks[seq] = now, self._spend(seq, share, step)
                if not chunks[seq]:
                    del chunks[seq]
        _keep_images_whole(chunks)

    def take_dropped(self) -> list[ImageKey]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def flush(self, owner: str) -> None:
        for key in [key for key in (*self._ready, *self._reading) if key[0][0] == owner]:
            self._drop(key)

    def _spend(self, seq: Sequence, share: int, step: Step) -> int:
        start = seq.num_scheduled
        for index, key, image in _images_from(seq, start):
            before = max(image.start - start, 0)  # rows
            if share <= before:
                break
            if key not in self._ready:
                work = self._read(seq, index, key, share - before, not (before or step.tower))
                if work:
                    step.tower.append(work)
                    share = max(share - work.cost, before)
                if key not in self._ready:
                    return before
            self._held[key] = self._ready[key] = self._ready.pop(key)
        return min(share, seq.num_expected - start)

    def _read(
        self, seq: Sequence, index: int, key: ImageKey, share: int, is_first: bool
    ) -> TowerWork | None:
        """The layers that `share` pays for. A step's first work has one, whatever it costs."""
        image = seq.request.images[index]
        # Once an image is read, the policies choose who has the tower next.
        if key not in self._reading and (self._awaited or not self._is_free(image)):
            return None
        each, done = self._layer_cost(image), self._reading.get(key, 0)
        if not (layers := min(max(share // each, int(is_first)), self._costs.layers - done)):
            return None
        self._held[key], self._reading[key] = image.length, done + layers
        if done + layers == self._costs.layers:
            self._ready[key] = image.length
            del self._reading[key]
        return TowerWork(seq.block_table.slot, index, done, done + layers, layers * each)

    def _is_free(self, image: Image) -> bool:
        held = sum(self._held.values()) + image.length
        return not self._reading and held <= self._costs.held_tokens

    def _layer_cost(self, image: Image) -> int:
        return ceil(image.length * (self._costs.per_token + image.length * self._costs.per_pair))

    def _drop(self, key: ImageKey) -> None:
        self._ready.pop(key, None)
        self._reading.pop(key, None)
        self._dropped.append(key)


def _images_from(seq: Sequence, start: int) -> Iterator[tuple[int, ImageKey, Image]]:
    """Those that have a token at or after `start`, with their indexes in the request."""
    for index, image in enumerate(seq.request.images):
        if image.end > start:
            yield index, (seq.request.extra_keys, image.digest), image


def _keep_images_whole(chunks: dict[Sequence, int]) -> None:
    """Ends each chunk before any image that it would cut, if its tokens attend both ways.

    The first that this would leave empty takes its whole image instead, beyond the step's budget.
    """
    may_grow = True
    for seq, count in list(chunks.items()):
        start, end = seq.num_scheduled, seq.num_scheduled + count
        for image in seq.request.images:
            if not (image.bidirectional and image.start < end < image.end):
                continue
            if start < image.start:
                chunks[seq] = image.start - start
            elif may_grow:
                chunks[seq], may_grow = image.end - start, False
            else:
                del chunks[seq]
