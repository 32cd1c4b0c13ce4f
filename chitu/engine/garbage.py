"""Keeps Python's cycle collector from stalling work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_collections() -> Iterator[None]:
    """For building a large model, where collections would take most of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def resume_collections() -> None:
    """Collects only the objects that are made from now on."""
    gc.freeze()
    gc.enable()


def defer_full_collections() -> None:
    """A full one visits every queued request and cached page, which can take a second."""
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 2**31 - 1)
    resume_collections()


def collect_if_due() -> None:
    """Runs a deferred full collection. The engine calls this when it is idle."""
    if gc.get_count()[2] > 100:
        gc.collect()
