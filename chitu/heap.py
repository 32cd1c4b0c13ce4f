"""Getting glibc to give back the memory that is free. Other allocators are left alone."""

import ctypes
import os

M_ARENA_MAX = -8


def compact_heap_variables() -> dict[str, str]:
    """For a process yet to start. Aligning a tensor leaves slivers beside it. If glibc caches
    those, freed tensors never merge, and a busy engine gains a megabyte a minute.

    The user's own tunables come last, and so win.
    """
    ours = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    return {"GLIBC_TUNABLES": ":".join(filter(None, [ours, os.environ.get("GLIBC_TUNABLES")]))}


def keep_one_heap() -> None:
    """For threads yet to start. A thread's own heap would keep tens of megabytes after a trim."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(M_ARENA_MAX, 1)


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
