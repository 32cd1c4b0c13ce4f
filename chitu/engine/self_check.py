"""Tries each GPU kernel that a model will use against the reference, before any download.

The real model runs a few tokens, at its real widths, on a cache of noise. It has no weights: a
product gives noise, and is checked apart, on a slice of a random matrix in the same number format.
Each distinct call is made only once, so many layers take no longer than one.
"""

import gc
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, cast

import numpy as np
import torch
from msgspec import structs
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from chitu.config.layout import Layout, with_layout
from chitu.config.schema import MoeConfig
from chitu.distributed.group import Ranks
from chitu.engine.hardware import Hardware
from chitu.engine.model import UnloadedModel, imagine_model
from chitu.errors import ChituError
from chitu.models.builder import BuildContext
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.gpu.checks import TOLERANCES, batch_of, checking, compare, for_reference
from chitu.ops.gpu.kernels import GpuOps
from chitu.ops.gpu.select import triton_attention
from chitu.ops.reference import Ops
from chitu.ops.types import SAMPLING_ROW, Activation, Batch, PagedCache
from chitu.protocol.cache import CacheLayout, PageGroup
from chitu.runner.kv_cache import KVCache
from chitu.weights.source import Source

log = logging.getLogger(__name__)

_ROW_COUNTS = (1, 24, 48, 100, 300)  # between them, they take every tile and cuBLAS
_SLICE = 256  # rows of a matrix that are checked
_EXPERTS = 4
_CONTEXT = 4400  # tokens: enough that sparse attention has to choose among them
_CHOICES = ("route", "indexer_topk")  # ops whose results a near tie can change
_SET_TOLERANCE = 0.3  # about one entry in 22 is another
_REFERENCE = Ops()


def check_gpu(hardware: Hardware) -> None:
    """Raises ChituError, naming the op and its kernels, if one fails or gives a wrong result."""
    began, ops = time.perf_counter(), hardware.ops
    assert isinstance(ops, GpuOps)
    try:
        count = _check_model(hardware, ops)
    except ChituError as error:
        raise ChituError(
            f"the GPU {error}. Triton needs a C compiler and Python's headers. If they are "
            "installed, please report this with the file that script/gpu_check.sh writes"
        ) from error
    gc.collect()
    ops.device.release()
    log.info("%d GPU ops match the reference (%.1f s)", count, time.perf_counter() - began)


def _check_model(hardware: Hardware, ops: GpuOps) -> int:
    # One rank that holds everything calls every op. A library's attention was checked as chosen.
    infer = replace(with_layout(hardware.config, Layout()).infer, moe=MoeConfig())
    config, gpu = replace(hardware.config, infer=infer), ops.device
    checked = _CheckedOps(ops.with_attention(triton_attention(gpu)))
    unloaded = imagine_model(
        hardware.architecture, BuildContext(cast(Ops, checked), config, Ranks())
    )
    model, context = unloaded.model, min(unloaded.model.context, _CONTEXT)
    _set_stand_ins(unloaded, gpu.torch_device)
    for rotary in model.rotaries:
        rotary.tabulate(context, torch.float32 if config.use_float32_rotary else ops.dtype)
    cache_dtype = ops.dtype if infer.kv_cache_dtype == "auto" else torch.float8_e4m3fn
    caches = checked.noisy_caches(
        unloaded, infer.page_tokens(model.snapshots), context, cache_dtype
    )

    rows = min(20, context // 3)
    steps = (  # a slot only moves forward, since a recurrent state counts its tokens
        [Span(0, 2 * rows, 1), Span(1, 0, 2 * rows)],
        [Span(0, context - 1, 1), Span(1, min(context - rows, 270), rows)],
    )
    for spans in steps:
        batch = batch_of(gpu, spans, AttentionMetadata(recorded=False), caches)
        hidden = model.forward(replace(batch, segments=batch.slots))
        if model.mtp:
            model.forward_mtp(batch, hidden)
    if model.head:
        model.logits(hidden[:1])
        checked.check_sampling(model.vocab_size)
    return len(checked.results)


@dataclass(frozen=True)
class _StandIn:
    """In place of a matrix. It is read only if it is checked."""

    source: Source
    coarsest: torch.dtype
    bias: Tensor | None
    on_host: bool

    @property
    def outputs(self) -> int:
        return self.source.shape[0]

    @property
    def gives_float32(self) -> bool:
        return self.coarsest == torch.float32 and not self.source.encoding.low_bit

    @property
    def inputs(self) -> int:
        return self.source.shape[1]

    @property
    def kind(self) -> Hashable:
        return self.inputs, self.source.encoding, self.coarsest, self.bias is None, self.on_host

    def cut(self, outputs: int | None = _SLICE, inputs: int | None = None) -> "_StandIn":
        rows, columns = map(range, self.source.shape)
        bias = None if self.bias is None else self.bias[:outputs]
        return replace(self, source=self.source.part(rows[:outputs], columns[:inputs]), bias=bias)


def _set_stand_ins(unloaded: UnloadedModel, place: torch.device) -> None:
    for vector, value in unloaded.weights.vectors.items():
        vector.set(value, place)
    for matrix, source in unloaded.weights.matrices.items():
        bias = matrix.bias.value if matrix.bias else None
        coarsest = unloaded.precision.coarsest(matrix, source.encoding)
        matrix.value = cast(Any, _StandIn(source, coarsest, bias, matrix.on_host))


class _CheckedOps:
    """Stands for `Ops`. A kind of call runs once on both back ends, and later ones repeat that."""

    def __init__(self, ops: GpuOps) -> None:
        self._ops, self.device, self.dtype, self.empty = ops, ops.device, ops.dtype, ops.empty
        self._random = torch.Generator()
        self.results: dict[Hashable, Any] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._call, op)

    def embed(self, tokens: Tensor, table: _StandIn, scale: float = 1.0, first: int = 0) -> Tensor:
        def check() -> None:
            some = self.device.upload(np.arange(0, 2 * _SLICE, 37, dtype=np.int32))
            [ours], [theirs], _ = self._load([table.cut()])
            expected = _REFERENCE.embed(some.cpu(), theirs, scale)
            compare(self._ops.embed(some, ours, scale), expected, TOLERANCES[self.dtype])

        self._once("embed", table.kind, check)
        return self._noise(len(tokens), table.inputs)

    def linear(
        self,
        x: Tensor,
        matrices: Sequence[_StandIn],
        activation: Activation | None = None,
        limit: float = inf,
        wanted: Tensor | None = None,
    ) -> Tensor:
        def multiply(ops: Ops, x: Tensor, own: Sequence[Any]) -> Tensor:
            return ops.linear(x, own, activation, limit)

        kind = (*(matrix.kind for matrix in matrices), activation, limit)
        cut = (matrix.cut() for matrix in matrices)
        self._once("linear", kind, lambda: self._check_product(multiply, x.shape[1:], list(cut)))
        width = matrices[0].outputs if activation else sum(m.outputs for m in matrices)
        # A router's logits have all 24 bits. With 8, many would tie.
        return self._noise(len(x), width, exact=matrices[0].gives_float32)

    def linear_by_head(self, x: Tensor, matrices: Sequence[_StandIn]) -> Tensor:
        def check() -> None:
            cut = [matrix.cut() for matrix in matrices[:2]]
            shape = (len(cut), x.shape[2])
            self._check_product(lambda ops, x, own: ops.linear_by_head(x, own), shape, cut)

        self._once("linear_by_head", matrices[0].kind, check)
        return self._noise(len(x), len(matrices), matrices[0].outputs)

    def experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        matrices: Sequence[_StandIn],
        held: range,
        limit: float = inf,
        activation: Activation = "silu",
        gated: bool = True,
    ) -> Tensor:
        each, how = 2 + gated, (limit, activation, gated)
        count, shared = min(len(held), _EXPERTS), matrices[each * len(held) :]

        def multiply(ops: Ops, x: Tensor, own: Sequence[Any]) -> Tensor:
            row = torch.arange(len(x), device=x.device)[:, None]
            chosen = (row + torch.arange(min(count, 2), device=x.device)) % count
            chosen = torch.cat([chosen, *[row * 0 + count] * bool(shared)], 1).int()
            return ops.experts(x, chosen, 1 / (2 + chosen), own, range(count), *how)

        def check() -> None:
            some = enumerate([*matrices[: each * count], *shared], 1)
            cut = [m.cut() if i % each else m.cut(None, _SLICE) for i, m in some]
            self._check_product(multiply, x.shape[1:], cut)

        self._once("experts", (frozenset(m.kind for m in matrices), *how), check)
        return self._noise(*x.shape)

    def attend_to_latents(
        self, q: Tensor, keys: Sequence[_StandIn], values: Sequence[_StandIn], *rest: Any
    ) -> Tensor:
        def check() -> None:
            count = min(len(keys), 16)
            ours, theirs, tolerance = self._load([*keys[:count], *values[:count]])
            given = for_reference((q[:, :count], *rest))
            expected = _REFERENCE.attend_to_latents(
                given[0], theirs[:count], theirs[count:], *given[1:]
            )
            got = self._ops.attend_to_latents(q[:, :count], ours[:count], ours[count:], *rest)
            compare(got.flatten(1), expected.flatten(1), tolerance)

        self._once("attend_to_latents", (keys[0].kind, values[0].kind, _kind_of(rest)), check)
        return self._noise(*q.shape[:2], values[0].outputs)

    def check_sampling(self, vocabulary: int) -> None:
        def check() -> None:
            logits = 3 * torch.randn(10, vocabulary, generator=self._random)
            draws = np.zeros(len(logits), SAMPLING_ROW)
            draws["key"], draws["top_p"], draws["top_k"] = (
                range(10),
                [1, 0.5] * 5,
                [0] * 6 + [20] * 4,
            )
            for draws["temperature"] in (0, 0.8):
                tokens = self._ops.sample(logits.to(self.device.torch_device), draws)
                compare(
                    tokens[:, None], _REFERENCE.sample(logits, draws)[:, None], 0, near_ties=True
                )

        self._once("sample", None, check)

    def noisy_caches(
        self, unloaded: UnloadedModel, page_size: int, context: int, dtype: torch.dtype
    ) -> dict[str, PagedCache]:
        """For two slots. States of one shape share theirs."""
        states, pages = unloaded.model.states, context // page_size + 1
        alike = {structs.replace(state, name=""): state for state in states}
        groups = tuple(PageGroup(window, 2 * pages, pages) for window in {s.window for s in states})
        layout = CacheLayout(page_size, groups, context)
        caches = KVCache(self._ops, list(alike.values()), layout, 2, dtype).caches
        for cache in caches.values():
            cache.data.copy_(torch.randn(cache.data.shape, generator=self._random))
            cache.host_table[:] = np.arange(2 * pages)[::-1].reshape(2, pages)
            cache.table.copy_(self.device.upload(cache.host_table))
        return {state.name: caches[alike[structs.replace(state, name="")].name] for state in states}

    def _call(self, op: str, *args: Any, **options: Any) -> Any:
        def check() -> Any:
            given = for_reference((args, tuple(options.values())))
            expected = getattr(_REFERENCE, op)(
                *given[0], **dict(zip(options, given[1], strict=True))
            )
            result = getattr(self._ops, op)(*args, **options)
            # An op that gives nothing works in place. Any op may write to a cache.
            count = 1 if op == "prepare_latents" else None  # it leaves its key undefined
            in_place = (args[:count], options), (given[0][:count], given[1])
            ours, theirs = in_place if result is None else (result, expected)
            for pair in zip(_tensors(ours), _tensors(theirs), strict=True):
                exact = not pair[0].is_floating_point()
                compare(*pair, 0 if exact else TOLERANCES[self.dtype], near_ties=op in _CHOICES)
            if op == "indexer_topk":  # few rows have to choose, so none of them may be far off
                compare(_as_sets(result), _as_sets(expected), _SET_TOLERANCE)
            for cache, expected in zip(_caches((args, options)), _caches(given), strict=True):
                coarsest = max(TOLERANCES[self.dtype], TOLERANCES[cache.data.dtype])
                compare(cache.data, expected.data, coarsest)
            return result

        result = self._once(op, _kind_of((args, tuple(options.items()))), check)
        return tree_map_only(Tensor, torch.clone, result)

    def _once(self, op: str, kind: Hashable, check: Callable[[], Any]) -> Any:
        if (op, kind) not in self.results:
            with checking(self.device, f"the op {op}"):
                self.results[op, kind] = check()
        return self.results[op, kind]

    def _check_product(
        self,
        multiply: Callable[[Ops, Tensor, Sequence[Any]], Tensor],
        row: Sequence[int],
        matrices: Sequence[_StandIn],
    ) -> None:
        """For every number of rows that has a kernel of its own, and then in graphs."""
        ours, theirs, tolerance = self._load(matrices)
        x = self._noise(max(_ROW_COUNTS), *row)
        expected = multiply(_REFERENCE, for_reference(x), theirs)
        results = [multiply(self._ops, x[:rows], ours) for rows in _ROW_COUNTS]
        for some in (x[:1], x):
            results.append(self.device.capture(partial(multiply, self._ops, some, ours))().clone())
        for result in results:
            compare(result.flatten(1), expected[: len(result)].flatten(1), tolerance)
            if self.device.batch_invariant and not result[0].equal(results[0][0]):
                raise ChituError(
                    "its bits depend on the number of rows, so it isn't batch-invariant"
                )

    def _load(self, matrices: Sequence[_StandIn]) -> tuple[list[Any], list[Any], float]:
        """For the GPU's ops and for the reference; and how far their products may differ."""
        ours, theirs, tolerance = [], [], TOLERANCES[self.dtype]
        for matrix in matrices:
            ops, source = self._ops.host if matrix.on_host else self._ops, matrix.source
            assert ops
            how, rows = (
                (source.shape, source.encoding, matrix.coarsest),
                source.read(slice(0, matrix.outputs)),
            )
            ours.append(ops.matrix(*how, matrix.bias))
            theirs.append(_REFERENCE.matrix(*how, for_reference(matrix.bias)))
            ours[-1].write_rows(0, rows)
            theirs[-1].write_rows(0, rows)
            tolerance = max(tolerance, TOLERANCES[getattr(ours[-1], "operand", matrix.coarsest)])
        return ours, theirs, tolerance

    def _noise(self, *shape: int, exact: bool = False) -> Tensor:
        noise = torch.randn(shape, generator=self._random)
        return noise.to(self.device.torch_device, None if exact else self.dtype)


def _as_sets(chosen: Tensor) -> Tensor:
    """Lists of entries, padded with -1, as a 1 for each entry that is listed."""
    return torch.zeros(len(chosen), 1 + _CONTEXT).scatter_(1, 1 + chosen.cpu().long(), 1)[:, 1:]


def _kind_of(value: Any) -> Hashable:
    """All but the values of an argument."""
    match value:
        case Tensor():
            return value.shape, value.stride(), value.dtype
        case PagedCache():
            return _kind_of(value.data), value.stride
        case Batch():
            return len(value.slots)
        case tuple():
            return tuple(map(_kind_of, value))
    return cast(Hashable, value)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _caches(tree: Any) -> list[PagedCache]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, PagedCache)]
