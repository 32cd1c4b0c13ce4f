"""Reads and packs a checkpoint while torch is imported, so it must not import torch."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from chitu.config.layout import LaunchArgs, Layout
from chitu.errors import ChituError
from chitu.utils.machine import cpu_budget, has_gpu_driver, memory_budget, read_into_file_cache
from chitu.weights.early import EarlyWeights

CHUNK = 32 << 20  # bytes. After each, the thread has to win the GIL back
_IMPORT_BYTES = 512 << 20  # that the imports may yet take


@contextmanager
def reading_ahead(wait_for_launch: Callable[[], LaunchArgs]) -> Iterator[EarlyWeights]:
    """It stops with the block, so that the loader has the disk to itself.

    Any fault of the files or the kernels is left for the loader to meet, and explain.
    """
    stop, early = threading.Event(), EarlyWeights()

    def run() -> None:
        args = wait_for_launch()
        files = [Path(os.fsdecode(name)) for name in args.weight_files]
        limit = memory_budget().amount // 2  # any more might be evicted before it is loaded
        if packs_early(args):
            threads = max(min(args.config.infer.load_threads, cpu_budget().amount - 1), 1)
            with suppress(ChituError, ImportError, OSError):
                early.pack(files, limit - _IMPORT_BYTES, threads)
        with suppress(OSError):
            read_ahead(files, limit - early.size, stop.is_set)

    threading.Thread(target=run, daemon=True).start()
    try:
        yield early
    finally:
        stop.set()
        early.stop()


def packs_early(args: LaunchArgs) -> bool:
    """Whether this rank is likely to hold whole matrices, compressed, and is alone on its node."""
    config, infer, place = args.config, args.config.infer, args.place
    on_cpu = infer.device == "cpu" or (infer.device == "auto" and not has_gpu_driver())
    compresses = infer.attn_type == "auto" and infer.compress_weights
    as_stored = config.precision == "bfloat16" and not (config.quant or config.skip_preprocess)
    alone = Layout.of(infer).world == place.sharers == 1 and not place.shared_folder
    # A rank that is bound to a NUMA node must touch its memory from there.
    unbound = infer.bind_process_to_cpu in ("auto", "none")
    return on_cpu and compresses and as_stored and alone and unbound


def read_ahead(files: Sequence[Path], limit: int, stopped: Callable[[], bool]) -> None:
    """In order, and at most `limit` bytes in all."""
    for path in files:
        with path.open("rb") as file:
            start, count = 0, CHUNK
            while count == CHUNK and limit and not stopped():
                count = read_into_file_cache(file.fileno(), start, min(CHUNK, limit))
                start, limit = start + count, limit - count
