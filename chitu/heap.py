"""Getting glibc to give back the memory that loading used. Other allocators are left alone."""

import ctypes

M_ARENA_MAX = -8


def keep_one_heap() -> None:
    """For threads yet to start. A thread's own heap would keep tens of megabytes after a trim."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(M_ARENA_MAX, 1)


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
