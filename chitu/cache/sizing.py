"""Decides how many pages each group gets."""

from bisect import bisect_right
from collections.abc import Sequence
from math import lcm

from chitu.config.schema import InferConfig
from chitu.errors import ChituError
from chitu.protocol.state import CacheLayout, PagedState, PageGroup

MOST_SPARE_PAGES = 1 << 20  # the scheduler keeps a record of each
PAGES_A_SNAPSHOT = 8  # where memory is short. The two then take about as much of it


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
    longest = min(config.max_seq_len, context)
    per_request = -(-longest // size)

    def most_held(window: int | None) -> int:
        if window is None or config.cache_type == "skew":
            return per_request
        return min(per_request, -(-(window + max_chunk) // size) + 1)  # its ends may split pages

    def layout(pages: int, *, trim: bool, spacing: int = 1) -> CacheLayout:
        groups = []
        for window in dict.fromkeys([*windows, *(state.window for state in states)]):
            held, ratio = most_held(window), config.window_cache_ratio if window else 1
            count = max(int(pages * ratio) // (spacing if window else 1), min(pages, held))
            count = min(count, config.seats * held) if trim else count
            settled = held
            if window and snapshots and config.cache_type == "paged":
                settled = min(held, -(-(window + 2 * config.rewind) // size) + 1)
                count = min(count, 2 * config.seats * settled + held) if ratio == 1 else count
            held = min(held, count)
            groups.append(PageGroup(window, count, held, max(held - settled, 0)))
        cramped = any(pages < most_held(group.window) for group in groups)
        return CacheLayout(
            size, tuple(groups), min(longest, pages * size) if cramped else longest, lookahead
        )

    if config.max_total_tokens:
        return layout(-(-config.max_total_tokens // size), trim=False)
    if config.num_blocks > 0:
        return layout(config.num_blocks, trim=False)
    # A GPU's memory is for nothing else, so there the prefix cache gets all that is spare.
    trim = not (config.device == "cuda" and config.prefix_cache and config.cache_type == "paged")
    spaced = snapshots and config.cache_type == "paged" and config.window_cache_ratio == 1
    spacing, useful = PAGES_A_SNAPSHOT if spaced else 1, config.seats * per_request
    affordable = bisect_right(
        range(1, (useful * spacing if trim else max(useful, MOST_SPARE_PAGES)) + 1),
        memory,
        key=lambda pages: cache_bytes(states, layout(pages, trim=trim, spacing=spacing), itemsize),
    )
    return layout(max(affordable, 1), trim=trim, spacing=spacing)


def cache_bytes(states: list[PagedState], layout: CacheLayout, itemsize: int) -> int:
    pages = {group.window: group.pages for group in layout.groups}
    return sum(pages[s.window] * s.page_bytes(layout.page_size, itemsize) for s in states)
