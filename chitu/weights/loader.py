"""Finds the source of each of a model's matrices, and streams them into place."""

import logging
import re
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import product
from math import prod

import torch
from torch import Tensor

from chitu.errors import ChituError
from chitu.ops.cpu.kernels import CpuOps
from chitu.ops.encoding import COMPRESSED
from chitu.ops.reference import Ops
from chitu.utils.machine import keep_one_heap, trim_heap
from chitu.utils.progress import progress
from chitu.weights.early import Begun, EarlyWeights
from chitu.weights.formats import QuantConfig, open_matrix
from chitu.weights.formats.gguf import BlockSource
from chitu.weights.parameters import MatrixParameter, Parameters, Shape, VectorParameter
from chitu.weights.precision import Precision
from chitu.weights.source import CPU_PIECE, GPU_PIECE, LARGEST_GROUP, Source, WeightReader
from chitu.weights.tensors import Index, Stored, StoredTensor, Tensors

logger = logging.getLogger(__name__)

_SEEDED_ROWS = 32  # rows with a seed of their own, so that a weight is the same however it is cut
_RUNS_PER_THREAD = 24
_COMPRESSED_PIECE = 4 * CPU_PIECE  # its kernel takes a panel at a time, so it needn't fit a cache

_Piece = tuple[MatrixParameter, Source, slice]  # some rows of a matrix


@dataclass(frozen=True)
class Weights:
    """All that a model will hold. No matrix has been read yet."""

    vectors: dict[VectorParameter, Tensor]
    matrices: dict[MatrixParameter, Source]

    @cached_property
    def size(self) -> int:
        """The bytes on the rank's device."""
        matrices = sum(s.size for m, s in self.matrices.items() if not m.on_host)
        return matrices + 4 * sum(map(torch.numel, self.vectors.values()))

    @cached_property
    def host_size(self) -> int:
        return sum(source.size for matrix, source in self.matrices.items() if matrix.on_host)

    def held_in(self, precision: Precision) -> "Weights":
        return Weights(self.vectors, {m: precision.held(m, s) for m, s in self.matrices.items()})


def resolve(parameters: Parameters, reader: WeightReader, precision: Precision) -> Weights:
    """Finds every parameter, in the format that it will be held in."""

    def find(matrix: MatrixParameter) -> Source:
        if matrix.derive:
            shards = [reader.matrix(s.name, s.shape).part(s.rows, s.columns) for s in matrix.shards]
            return precision.apply(matrix, _derived(matrix.shape, matrix.derive, shards))
        [shard] = matrix.shards
        whole, columns = reader.matrix(shard.name, shard.shape), shard.columns
        if not precision.quant:
            return precision.apply(matrix, whole.part(shard.rows, columns))
        # Whole groups are rounded and then cut, so that every layout has the same weights.
        before = columns.start % LARGEST_GROUP
        wide = range(whole.shape[1])[
            columns.start - before : columns.stop + -columns.stop % LARGEST_GROUP
        ]
        rounded = precision.apply(matrix, whole.part(shard.rows, wide))
        return rounded.part(range(len(shard.rows)), range(before, before + len(columns)))

    matrices = {matrix: find(matrix) for matrix in parameters.matrices}
    vectors = {v: v.held(reader.vector(v)) for v in parameters.vectors}
    return Weights(vectors, matrices)


def load(
    weights: Weights,
    ops: Ops,
    precision: Precision,
    threads: int,
    early: EarlyWeights | None = None,
) -> None:
    """Reads the weights into the back end's own layout, and sets each parameter's `value`."""
    for vector, value in weights.vectors.items():
        vector.set(value, ops.device.torch_device)
    if slow := [m.name for m, s in weights.matrices.items() if precision.is_ragged(m, s.encoding)]:
        logger.warning(
            "%d matrices, such as %s, change scale within runs of 16 inputs, which is several "
            "times slower: infer.tp_size can cut them so, where infer.pp_size keeps them whole, "
            "and GPTQ's desc_act always does it on a GPU",
            len(slow),
            slow[0],
        )
    begun = _take_over(early, weights) if early else {}
    for matrix, source in weights.matrices.items():
        bias = matrix.bias.value if matrix.bias else None
        coarsest = precision.coarsest(matrix, source.encoding)
        own = ops.host if matrix.on_host else ops
        assert own
        if matrix in begun:
            assert isinstance(own, CpuOps)
            matrix.value = own.begun_matrix(matrix.shape, begun[matrix].panels, coarsest, bias)
        else:
            matrix.value = own.matrix(matrix.shape, source.encoding, coarsest, bias)

    def copy(pieces: list[_Piece]) -> int:
        for matrix, source, rows in pieces:
            if isinstance(source, BlockSource):
                matrix.value.write_blocks(rows.start, source.blocks(rows), source.block.split)
            else:
                matrix.value.write_rows(rows.start, source.read(rows))
        return len(pieces)

    def size(source: Source) -> int:
        if ops.device.is_async:
            return GPU_PIECE
        return _COMPRESSED_PIECE if source.encoding == COMPRESSED else CPU_PIECE

    pieces = [
        (m, s, rows)
        for m, s in weights.matrices.items()
        for rows in s.pieces(size(s), begun[m].rows if m in begun else 0)
    ]
    # Each thread takes a run of neighbours. Two that touch a new huge page would each clear one.
    run = max(len(pieces) // (_RUNS_PER_THREAD * threads), 1)
    runs = [pieces[first : first + run] for first in range(0, len(pieces), run)]
    keep_one_heap()
    with (
        ThreadPoolExecutor(threads) as pool,
        progress("loading weights", len(pieces), "piece") as advance,
    ):
        for count in pool.map(copy, runs):
            advance(count)
    trim_heap()


def _take_over(early: EarlyWeights, weights: Weights) -> dict[MatrixParameter, Begun]:
    matrices = weights.matrices
    begun = early.take(
        {m: (s.extent, m.shape) for m, s in matrices.items() if s.encoding == COMPRESSED}
    )
    if count := sum(each.rows * matrix.shape[1] for matrix, each in begun.items()):
        share = count / sum(prod(matrix.shape) for matrix in matrices)
        logger.info("%.0f%% of the weights were packed while torch was imported", 100 * share)
    return begun


class CheckpointReader:
    """Reads a checkpoint's own tensors, and checks that the model has a place for each."""

    def __init__(self, stored: Stored, quant_config: QuantConfig, parameters: Parameters) -> None:
        for name, declared in parameters.ties.items():
            if twin := stored.pop(name, None):
                original = stored.setdefault(declared, twin)
                if original is not twin and not _equal(original, twin):
                    raise ChituError(f"config.json ties {name} to {declared}, but they differ")
        quant_config.review(stored)
        self._tensors, self._unused = Tensors(stored), parameters.unused
        self._open = cache(
            lambda name, shape: open_matrix(self._tensors, name, shape, quant_config)
        )

    def vector(self, vector: VectorParameter) -> Tensor:
        if vector.aliases:  # of several scales, such as one for each head, the largest suits all
            found = [self._tensors.take(n, None) for n in vector.aliases if n in self._tensors]
            scales = [each.read(...).float().flatten() for each in found]
            return torch.cat(scales).max()[None] if found else torch.ones(1)
        if not vector.choices:
            return self._tensors.take(vector.name, vector.shape).read(...)
        values = self._tensors.take(vector.name, vector.shape, (torch.int64, torch.int32)).read(...)
        if values.min() < 0 or values.max() >= vector.choices:
            raise ChituError(f"{vector.name} has a value outside 0 to {vector.choices - 1}")
        return values

    def matrix(self, name: str, shape: Shape) -> Source:
        return self._open(name, shape)

    def check_all_taken(self) -> None:
        for name, tensor in self._tensors.stored.items():
            # GPTQ's tools save a bias of zeros for a layer that has none.
            is_gptq_bias = name.endswith(".bias") and f"{name[:-4]}qweight" in self._tensors
            if is_gptq_bias and not tensor.read(...).any():
                self._tensors.take(name, None)
        self._tensors.check_all_taken(self._unused)


class RandomReader:
    """Seeded noise, in the formats that a config declares."""

    def __init__(
        self, quant_config: QuantConfig, parameters: Parameters, dtype: torch.dtype, seed: int
    ) -> None:
        self._quant_config, self._dtype, self._seed = quant_config, dtype, seed
        self._never_quantised = {m.name for m in parameters.matrices if m.role != "projection"}
        self._dtypes = parameters.dtypes

    def vector(self, vector: VectorParameter) -> Tensor:
        shape, generator = vector.shape, self._generator(vector.name, 0)
        if vector.aliases:
            return torch.ones(1)
        if vector.choices:
            firsts = torch.randint(vector.choices, (shape[0], 1), generator=generator)
            return (firsts + torch.arange(shape[1])) % vector.choices
        mean = 0.0 if vector.name.endswith("bias") else 1.0
        return torch.empty(shape).normal_(mean, 0.1, generator=generator)

    def matrix(self, name: str, shape: Shape) -> Source:
        inputs = shape[-1]
        bound = (3 / inputs) ** 0.5  # keeps activations near a variance of 1

        def read(rows: slice) -> Tensor:
            blocks = range(rows.start // _SEEDED_ROWS, -(-rows.stop // _SEEDED_ROWS))
            noise = torch.empty(len(blocks), _SEEDED_ROWS, inputs)
            for block, part in zip(blocks, noise, strict=True):
                part.uniform_(-bound, bound, generator=self._generator(name, block))
            return noise.flatten(0, 1)[rows.start % _SEEDED_ROWS :][: rows.stop - rows.start]

        source = Source.of_floats((shape[0], inputs), self._dtype, read)
        if dtype := self._dtypes.get(re.sub(r"(?<=\.experts\.)\d+", "0", name)):
            return self._quant_config.imitate_as(dtype, source)
        if name in self._never_quantised or self._quant_config.excludes(name):
            return source
        return self._quant_config.imitate(name, source)

    def _generator(self, name: str, block: int) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name} {block}".encode()))


def with_draft_layer(stored: Stored, draft: Stored, prefix: str) -> Stored:
    """Takes the MTP layer from a checkpoint of its own, whatever number it has there."""
    marker = "eh_proj.weight"
    theirs = min(
        (name.removesuffix(marker) for name in draft if name.endswith(marker)), default=None
    )
    if theirs is None and any(name.startswith(prefix) for name in draft):
        theirs = prefix
    if theirs is None:
        raise ChituError(f"infer.mtp_path holds no MTP layer: no tensor is named *{marker}")
    return {name: t for name, t in stored.items() if not name.startswith(prefix)} | {
        prefix + name.removeprefix(theirs): t
        for name, t in draft.items()
        if name.startswith(theirs)
    }


def renamed(stored: Stored, names: dict[str, str]) -> Stored:
    """`names` maps patterns to their replacements, which apply in order."""
    for pattern, replacement in names.items():
        stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored.items()}
    return stored


def unstacked(stored: Stored) -> Stored:
    """With a tensor for each expert, where a layer has them all in two."""
    stacks: dict[str, Sequence[str]] = {"gate_up_proj": ("gate_proj", "up_proj")}
    stacks |= {name: (name,) for name in ("up_proj", "down_proj")}
    result = {}
    for name, tensor in stored.items():
        prefix, _, last = name.removesuffix("_scale").rpartition(".")
        kind = "weight_scale" if name.endswith("_scale") else "weight"  # FP8's, one for each row
        if last not in stacks or len(tensor.shape) != 3:
            result[name] = tensor
            continue
        count, rows, inputs = tensor.shape
        height = rows // len(stacks[last])
        for expert, (part, module) in product(range(count), enumerate(stacks[last])):
            read = partial(_read_stacked, tensor, expert, slice(part * height, (part + 1) * height))
            own = StoredTensor((height, inputs), tensor.dtype, read)
            result[f"{prefix}.{expert}.{module}.{kind}"] = own
    return result


def _derived(shape: tuple[int, int], derive: Callable[..., Tensor], shards: list[Source]) -> Source:
    def read(rows: slice) -> Tensor:
        return derive(*(shard.floats(slice(0, shard.shape[0])) for shard in shards))[rows]

    return Source.of_floats(shape, torch.float32, read, whole=True)


def _read_stacked(stack: StoredTensor, expert: int, rows: slice, index: Index) -> Tensor:
    return stack.read((slice(expert, expert + 1), rows))[0][index]


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    pieces = (slice(first, first + 256) for first in range(0, a.shape[0], 256))
    return a.shape == b.shape and all(a.read(rows).equal(b.read(rows)) for rows in pieces)
