"""Picks the ops that an engine runs on CPU."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.cpu.native import choose_build, load_build
from chitu.ops.reference import Ops

log = logging.getLogger(__name__)


def can_compress(attn_type: str) -> bool:
    """Whether the ops that will be picked gain from compressed weights."""
    try:
        return attn_type == "auto" and load_build(_build()).expands_quickly
    except ImportError:
        return False


def _build() -> str:
    return choose_build(os.environ.get("CHITU_CPU_ISA"))


def select_cpu_ops(attn_type: str, cpus: Sequence[Sequence[int]]) -> Ops:
    """`cpus` has an entry for each compute thread."""
    if attn_type == "ref":
        log.warning("infer.attn_type=ref: running on the reference ops, which are slow")
    else:
        try:
            ops = CpuOps(build := _build(), cpus)
        except ImportError as error:
            log.warning(
                "RUNNING MANY TIMES SLOWER THAN IT COULD: %s has no native kernels (%s). They are "
                "built at install time, if there is a C++ compiler: install g++ or clang++, and "
                "then chitu again. If that folder is a clone, run from outside it.",
                Path(__file__).parents[1],
                error,
            )
        else:
            log.info("native CPU kernels: %s", build)
            torch.set_num_threads(1)  # its idle threads would spin on our cores
            return ops
    torch.set_num_threads(len(cpus))
    return Ops()
