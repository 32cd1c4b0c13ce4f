"""Compares a GPU's results with the reference's, for the checks that come before any download."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.encoding import FLOATS, Encoded, Encoding
from chitu.ops.gpu.attention import AttentionBackend, AttentionProblem
from chitu.ops.gpu.device import Gpu
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.linear import FP8_BLOCK
from chitu.ops.reference import Ops
from chitu.ops.types import Batch, PagedCache

# A row's relative error, by the coarsest type that a kernel rounds to. Each is several times what
# rounding causes. A fault in a kernel's indices or its synchronisation gives about 1.
TOLERANCES = {
    torch.float32: 1e-3,
    torch.float16: 0.01,
    torch.bfloat16: 0.03,
    torch.int8: 0.1,
    torch.float8_e4m3fn: 0.15,
}


@contextmanager
def checking(gpu: Gpu, what: str) -> Iterator[None]:
    """Turns any failure into an error that names the kernels that were launched meanwhile."""
    kernels: dict[str, None] = {}
    gpu.on_launch = lambda kernel: kernels.setdefault(kernel.fn.__name__)
    try:
        yield
    except Exception as error:  # a compiler, a library and a driver each raise their own
        names = f" (Triton kernels: {', '.join(kernels)})" if kernels else ""
        cause = str(error) if isinstance(error, ChituError) else f"{type(error).__name__}: {error}"
        raise ChituError(f"failed its check of {what}{names}: {cause}") from error
    finally:
        del gpu.on_launch


def compare(ours: Tensor, theirs: Tensor, tolerance: float, *, near_ties: bool = False) -> None:
    """With `near_ties`, a result is a choice, and rounding may change that in a few rows."""
    if ours.shape != theirs.shape:
        raise ChituError(f"it gave the shape {list(ours.shape)}, not {list(theirs.shape)}")
    ours, theirs = (x.cpu().double().reshape(-1, x.shape[-1]) for x in (ours, theirs))
    # The logarithm of an empty sum is -inf, or in a kernel merely very low.
    ours, theirs = ours.clamp(min=-1e9), theirs.clamp(min=-1e9)
    sizes = theirs.norm(dim=1)
    errors = (ours - theirs).norm(dim=1) / sizes.clamp(min=max(float(sizes.median()), 1e-30))
    wrong = ~(errors <= tolerance)
    if wrong.sum() > (len(wrong) // 10 if near_ties else 0):
        raise ChituError(
            f"{int(wrong.sum())} of {len(wrong)} rows differ from the reference, by up to "
            f"{float(errors.max()):.2g} of their size"
        )


def batch_of(
    gpu: Gpu, spans: Sequence[Span], metadata: AttentionMetadata, caches: dict[str, PagedCache]
) -> Batch:
    rows = [(row, span.start + row, span.slot, 1) for span in spans for row in range(span.rows)]
    tokens, positions, slots, ones = gpu.upload(np.array(rows, np.int32).T.copy())
    metadata.refill(spans, len(rows))
    return Batch(tokens, positions, slots, caches, ones, ones, attn_metadata=metadata)


def for_reference(value: Any) -> Any:
    """A copy on the host of an op's argument, with its activations in float32."""
    match value:
        case Tensor():
            return value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)
        case PagedCache():
            return replace(value, data=value.data.to("cpu", copy=True), table=value.table.cpu())
        case Batch():
            return Batch(value.tokens.cpu(), value.positions.cpu(), value.slots.cpu(), {})
        case tuple():
            return getattr(value, "_make", tuple)(map(for_reference, value))
    return value


def check_attention(backend: AttentionBackend, problem: AttentionProblem) -> None:
    """A step with every kind of row, and then graphs that are replayed at other lengths."""
    gpu, heads, size = problem.gpu, problem.heads, problem.page_size
    ops, random = GpuOps(gpu, problem.dtype, backend, fp8_products=False), torch.Generator()
    table = torch.randperm(3 * -(-600 // size), generator=random, dtype=torch.int32).view(3, -1)
    shape = (table.numel(), heads.cached, size, max(heads.key, heads.values.stop))
    data = torch.randn(shape, generator=random).to(problem.cache_dtype).to(gpu.torch_device)
    cache = PagedCache(data, table.to(gpu.torch_device), table.numpy())

    def run(window: int | None, metadata: AttentionMetadata, *steps: list[Span]) -> None:
        batch = batch_of(gpu, steps[0], metadata, {})
        q = torch.randn(len(batch.slots), heads.queries, heads.key, generator=random)
        q = q.to(gpu.torch_device, problem.dtype)
        how = (heads.values, heads.key**-0.5, window, heads.soft_cap, heads.causal)
        attend = partial(ops.attend, q, batch, cache, *how)
        replay = gpu.capture(attend) if metadata.decode.recorded else attend
        for spans in steps:
            fresh = batch_of(gpu, spans, metadata, {})
            batch.positions.copy_(fresh.positions)
            batch.slots.copy_(fresh.slots)
            expected = Ops().attend(*for_reference((q, batch, cache, *how)))
            compare(replay(), expected, TOLERANCES[problem.dtype])

    for window in problem.windows:
        with checking(gpu, "attention"):
            mixed = [Span(0, 500, 1), Span(1, 3, 2), Span(2, 270, 70)]
            run(window, AttentionMetadata(recorded=False), mixed)
        if backend.can_record:
            with checking(gpu, "attention in a graph"):
                steps = [Span(0, 5, 1), Span(1, 0, 1)], [Span(2, 590, 1), Span(0, 17, 1)]
                run(window, AttentionMetadata(recorded=True), *steps)
                steps = [Span(0, 0, 12)], [Span(2, 590, 1), Span(0, 17, 4), Span(1, 0, 7)]
                run(window, AttentionMetadata(recorded=True, prefill_spans=4), *steps)


def check_block_scaled_mm(ops: GpuOps) -> None:
    """cuBLAS multiplies FP8 blocks only on some GPUs, and only from CUDA 12.9 on."""
    with checking(ops.device, "a product"):
        x, matrices = _small_problem(ops, [(384, 1024)], fp8=True)
        replay = ops.device.capture(partial(ops.linear, x[0], matrices[0]))
        compare(replay(), Ops().linear(x[1], matrices[1]), TOLERANCES[torch.float8_e4m3fn])


def check_expert_library(ops: GpuOps, *, fp8: bool) -> None:
    """With an expert that gets no row, and rows that are for another rank's, or for none."""
    with checking(ops.device, "a layer of experts"):
        x, matrices = _small_problem(ops, [(256, 512), (256, 512), (512, 256)] * 3, fp8=fp8)
        ids = torch.tensor([[2, 4], [4, 0], [-1, -1], [5, 2]], dtype=torch.int32).repeat(75, 1)
        weights, place = torch.linspace(0.1, 1, ids.numel()).view_as(ids), ops.device.torch_device
        given = (x[0], ids.to(place), weights.to(place), matrices[0], range(2, 5))
        replay = ops.device.capture(partial(ops.experts, *given))
        theirs = Ops().experts(x[1], ids, weights, matrices[1], range(2, 5))
        compare(replay(), theirs, TOLERANCES[torch.float8_e4m3fn if fp8 else ops.dtype])


def _small_problem(
    ops: GpuOps, shapes: Sequence[tuple[int, int]], *, fp8: bool
) -> tuple[tuple[Tensor, Tensor], tuple[list[Any], list[Any]]]:
    """300 rows of inputs, and matrices. Each comes for the GPU, and then for the reference."""
    random, matrices = torch.Generator(), (list[Any](), list[Any]())
    blocks = Encoding("float8_e4m3fn", FP8_BLOCK, block_rows=FP8_BLOCK)
    for outputs, inputs in shapes:
        weights = torch.randn(outputs, inputs, generator=random)
        scales = torch.rand(outputs // FP8_BLOCK, inputs // FP8_BLOCK, generator=random) / 10
        rows = Encoded((weights / 20).to(ops.dtype))
        if fp8:
            codes = weights.to(torch.float8_e4m3fn).view(torch.uint8)
            rows = Encoded(codes, scales.repeat_interleave(FP8_BLOCK, 0))
        for own, made in zip((ops, Ops()), matrices, strict=True):
            encoding = blocks if fp8 else FLOATS[ops.dtype]
            made.append(own.matrix((outputs, inputs), encoding, ops.dtype, None))
            made[-1].write_rows(0, rows)
    x = torch.randn(300, shapes[0][1], generator=random).to(ops.dtype)
    return (x.to(ops.device.torch_device), x.float()), matrices
