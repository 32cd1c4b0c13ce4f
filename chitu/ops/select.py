"""Picks the ops that an engine runs on CPU."""

import logging
import time
from collections.abc import Sequence
from math import inf
from pathlib import Path

import torch

from chitu.errors import ChituError
from chitu.ops.cpu.builds import chosen_build, load_build
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.encoding import INTEGERS, Encoded, Encoding
from chitu.ops.reference import Ops

log = logging.getLogger(__name__)

_TIMED_ROUNDS = 10


def has_native_kernels(attn_type: str) -> bool:
    """Whether the ops that will be picked on CPU are the native ones."""
    try:
        return attn_type == "auto" and bool(load_build(chosen_build()))
    except ImportError:
        return False


def can_compress(attn_type: str) -> bool:
    """Whether they gain from compressed weights."""
    return has_native_kernels(attn_type) and load_build(chosen_build()).expands_quickly


def select_cpu_ops(attn_type: str, cpus: Sequence[Sequence[int]]) -> Ops:
    """`cpus` has an entry for each compute thread."""
    if attn_type == "ref":
        log.warning("infer.attn_type=ref: running on the reference ops, which are slow")
        torch.set_num_threads(len(cpus))
        return Ops()
    ops = CpuOps(build := _required_build(), cpus)
    log.info("native CPU kernels: %s", build)
    torch.set_num_threads(1)  # its idle threads would spin on our cores
    if ops.isa == "amx":
        choose_integer_unit(ops)
    return ops


def _required_build() -> str:
    package = Path(__file__).parents[1]
    try:
        build = chosen_build()
    except ImportError as error:
        raise ChituError(
            f"{package} has no native kernels ({error}). Install a wheel of chitu, or install a "
            "C++ compiler (g++ or clang++) and then chitu again. A clone must also be installed "
            "again once it has changed. To serve on a CPU without them, many times slower, set "
            "infer.attn_type=ref"
        ) from None
    try:
        load_build(build)
    except ImportError as error:
        raise ChituError(
            f"{package} has no {build} kernels ({error}): script/setup.sh builds only the best for "
            "its own processor. Run script/setup.sh --all-kernels, or set CHITU_CPU_ISA=generic "
            "for slower ones"
        ) from None
    return build


def choose_integer_unit(ops: CpuOps) -> None:
    """AMX and VNNI give the same bits, so the quicker can be taken. Which that is has to be timed:
    with a scale for every 32 inputs, AMX spends most of its time handing sums to the vectors."""
    random, shape = torch.Generator(), (256, 1024)
    encoding = Encoding("nibble", 32, levels=INTEGERS, has_offsets=True)
    codes = torch.randint(256, (256, 512), dtype=torch.uint8, generator=random)
    scales, x = torch.rand(256, 32, generator=random), torch.randn(96, 1024, generator=random)
    matrices, results, seconds = {}, {}, {True: inf, False: inf}
    for ops.integers_on_amx in seconds:
        matrices[ops.integers_on_amx] = matrix = ops.matrix(shape, encoding, torch.int8, None)
        matrix.write_rows(0, Encoded(codes, scales, offsets=-scales))
    for on_amx in [*seconds] * _TIMED_ROUNDS:
        began = time.perf_counter()
        results[on_amx] = ops.linear(x, [matrices[on_amx]])
        seconds[on_amx] = min(seconds[on_amx], time.perf_counter() - began)
    gain = seconds[False] / seconds[True]
    if not (same := results[True].equal(results[False])):
        log.warning("AMX gave wrong integer products: please report this")
    ops.integers_on_amx = same and gain > 1
    unit = "AMX" if ops.integers_on_amx else "VNNI"
    log.info("integer weights use %s, as AMX runs at %.2f times VNNI's speed here", unit, gain)
