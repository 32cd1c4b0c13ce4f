"""Decides how many pages each group of the KV cache gets."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import lcm

from chitu.config.schema import InferConfig
from chitu.errors import ChituError
from chitu.protocol.cache import CacheLayout, PagedState, PageGroup

MOST_SPARE_PAGES = 1 << 20  # the scheduler keeps a record of each
_MIN_SKEW_CONTEXT = 10240  # tokens. Below this, a skew cache gives up slots and not context
_PAGES_PER_SNAPSHOT = 8  # where memory is short. Pages and snapshots then take about equal shares


@dataclass(frozen=True)
class _Demand:
    """How many pages of each group requests can hold, and so how to lay out a cache."""

    config: InferConfig
    windows: tuple[int | None, ...]  # one for each group
    page_size: int
    longest: int  # tokens of a request
    max_chunk: int
    lookahead: int
    snapshots: bool

    def pages_of(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def layout(self, pages: int, *, trim: bool = False, spacing: int = 1) -> CacheLayout:
        """`pages` are those of a group with no window; a window gets one in `spacing` of them.

        With `trim`, no group has more than the slots could hold at once.
        """
        groups = tuple(self._group(window, pages, trim, spacing) for window in self.windows)
        too_small = any(pages < self._held(window, self.max_chunk) for window in self.windows)
        longest = min(self.longest, pages * self.page_size) if too_small else self.longest
        return CacheLayout(self.page_size, groups, longest, self.lookahead)

    def _held(self, window: int | None, step: int) -> int:
        """The most pages that one request holds, in steps of this many tokens."""
        whole = self.pages_of(self.longest)
        if window is None or self.config.cache_type == "skew":
            return whole
        return min(whole, self.pages_of(window + step) + 1)  # its ends may split pages

    def _group(self, window: int | None, pages: int, trim: bool, spacing: int) -> PageGroup:
        config = self.config
        prefill = decoding = self._held(window, self.max_chunk)
        count = int(pages * config.window_cache_ratio) // spacing if window else pages
        count = max(count, min(pages, prefill))
        if trim:
            count = min(count, config.slots * prefill)
        if window and self.snapshots and config.cache_type == "paged":
            decoding = min(prefill, self._held(window, 2 * config.rewind))
            if config.window_cache_ratio == 1:
                count = min(count, 2 * config.slots * decoding + prefill)
        held = min(prefill, count)
        return PageGroup(window, count, held, prefill_extra=max(held - decoding, 0))


def plan_cache(
    states: list[PagedState],
    config: InferConfig,
    *,
    windows: Sequence[int | None] = (),
    context: int,
    max_chunk: int,
    lookahead: int = 0,
    snapshots: bool = False,
    itemsize: int,
    memory: int,
) -> CacheLayout:
    """The size that the config gives, or else the most that is of use and fits in `memory` bytes.

    The result may be too large for `memory`, but only if the config says so or one page is.
    It has a group for each of `windows`, even if only other stages have states for it.
    With `snapshots`, a window's pages are large, so there are only twice as many as decoding needs.
    """
    size = config.page_tokens(snapshots)
    if size % (stride := lcm(*(state.stride for state in states))):
        raise ChituError(f"this model needs an infer.page_size that {stride} divides, not {size}")
    every_window = tuple(dict.fromkeys([*windows, *(state.window for state in states)]))
    longest = config.longest(context)
    demand = _Demand(config, every_window, size, longest, max_chunk, lookahead, snapshots)
    if config.max_total_tokens:
        return demand.layout(demand.pages_of(config.max_total_tokens))
    if config.num_blocks > 0:
        return demand.layout(config.num_blocks)

    # A GPU's memory is for nothing else, so there the prefix cache gets all that is spare.
    paged = config.cache_type == "paged"
    trim = not (config.device == "cuda" and config.prefix_cache and paged)
    spacing = _PAGES_PER_SNAPSHOT if snapshots and paged and config.window_cache_ratio == 1 else 1
    useful = config.slots * demand.pages_of(longest)
    most = useful * spacing if trim else max(useful, MOST_SPARE_PAGES)
    layout = partial(demand.layout, trim=trim, spacing=spacing)
    affordable = bisect_right(
        range(1, most + 1), memory, key=lambda pages: cache_bytes(states, layout(pages), itemsize)
    )
    pages = max(affordable, 1)
    if not paged and config.max_seq_len == "auto":  # or one request's run could take the whole pool
        share = max(pages * size // config.slots, _MIN_SKEW_CONTEXT)
        return replace(demand, longest=min(longest, share)).layout(pages, trim=trim)
    return layout(pages)


def cache_bytes(states: list[PagedState], layout: CacheLayout, itemsize: int) -> int:
    pages = {group.window: group.pages for group in layout.groups}
    return sum(pages[s.window] * s.page_bytes(layout.page_size, itemsize) for s in states)
