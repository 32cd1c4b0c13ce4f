"""Streams a checkpoint into a model's parameters, and accounts for every tensor."""

import logging
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from math import prod

import torch

from chitu.errors import ChituError
from chitu.ops.interface import Ops
from chitu.weights.checkpoint import StoredTensor
from chitu.weights.parameters import Parameter, Parameters, Shape

log = logging.getLogger(__name__)

PIECE = 1 << 20  # elements that a thread reads at a time
DERIVED = ("rotary_emb.inv_freq",)  # old checkpoints saved these; they follow from the config


def load_parameters(
    parameters: Parameters,
    checkpoint: dict[str, StoredTensor],
    ops: Ops,
    dtype: torch.dtype,
    *,
    keep_dtype: bool,
    threads: int,
) -> None:
    tensors = _account(parameters, checkpoint)
    pieces: list[tuple[Parameter, int, StoredTensor, slice]] = []
    differing: set[torch.dtype] = set()
    for parameter in parameters.declared:
        stored = reduce(torch.promote_types, (_dtype(name, tensors) for name in parameter.sources))
        if parameter.dtype(stored) != parameter.dtype(dtype):
            differing.add(stored)
        parameter.allocate(ops, stored if keep_dtype else dtype)
        first = 0
        for name, shape in parameter.sources.items():
            pieces += [(parameter, first, tensors[name], rows) for rows in _pieces(shape)]
            first += shape[0]
    if differing:
        found = " and ".join(sorted(map(str, differing)))
        action = "keeping them" if keep_dtype else "converting them (see keep_dtype_in_checkpoint)"
        log.warning(f"weights are {found}, not {dtype}: {action}".replace("torch.", ""))

    def copy(parameter: Parameter, first: int, tensor: StoredTensor, rows: slice) -> None:
        parameter.write_rows(first + rows.start, tensor.read(rows))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda piece: copy(*piece), pieces))


def _account(
    parameters: Parameters, checkpoint: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The checkpoint's tensors under exactly the declared names, with the declared shapes."""
    tensors = {name: t for name, t in checkpoint.items() if not name.endswith(DERIVED)}
    for name, declared in parameters.ties.items():
        if twin := tensors.pop(name, None):
            original = tensors.setdefault(declared, twin)
            if original is not twin and not _equal(original, twin):
                raise ChituError(f"config.json ties {name} to {declared}, but they differ")
    shapes = parameters.shapes()
    if missing := shapes.keys() - tensors.keys():
        raise ChituError(f"the checkpoint lacks {_some(missing)}")
    if unexpected := tensors.keys() - shapes.keys():
        raise ChituError(f"config.json has no place for the checkpoint's {_some(unexpected)}")
    for name, shape in shapes.items():
        if (found := tensors[name].shape) != shape:
            raise ChituError(f"{name} has shape {list(found)}; config.json implies {list(shape)}")
    return tensors


def _dtype(name: str, tensors: dict[str, StoredTensor]) -> torch.dtype:
    if isinstance(dtype := tensors[name].dtype, str):
        raise ChituError(f"{name} is stored as {dtype}, not as bfloat16, float16 or float32")
    return dtype


def _pieces(shape: Shape) -> Iterator[slice]:
    rows = max(PIECE // prod(shape[1:]) // 32, 1) * 32  # whole panels
    return (slice(first, min(first + rows, shape[0])) for first in range(0, shape[0], rows))


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    return a.shape == b.shape and all(a.read(r).equal(b.read(r)) for r in _pieces(a.shape))


def _some(names: Collection[str]) -> str:
    listed = ", ".join(sorted(names)[:3])
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed
