"""A checkpoint of seeded noise, for debug.skip_model_load."""

import zlib
from functools import partial

import torch
from torch import Tensor

from chitu.weights.checkpoint import StoredTensor
from chitu.weights.parameters import Parameters, Shape


def random_checkpoint(
    parameters: Parameters, dtype: torch.dtype, seed: int
) -> dict[str, StoredTensor]:
    def read(name: str, shape: Shape, rows: slice) -> Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name} {rows}".encode()))
        noise = torch.empty(len(range(shape[0])[rows]), *shape[1:])
        if len(shape) == 2:
            bound = (3 / shape[1]) ** 0.5  # keeps activations near a variance of 1
            return noise.uniform_(-bound, bound, generator=generator)
        return noise.normal_(0.0 if name.endswith("bias") else 1.0, 0.1, generator=generator)

    return {
        name: StoredTensor(shape, dtype, partial(read, name, shape))
        for name, shape in parameters.shapes().items()
    }
