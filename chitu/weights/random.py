"""A checkpoint of seeded noise, in the formats that a config announces."""

import zlib

import torch
from torch import Tensor

from chitu.weights.formats import QuantConfig
from chitu.weights.parameters import Parameters, Shape, VectorParameter
from chitu.weights.source import Source

_SEEDED_ROWS = 32  # rows with a seed of their own, so that a weight is the same however it is cut


class RandomCheckpoint:
    """Seeded noise, in the formats that a config declares."""

    def __init__(
        self, quant_config: QuantConfig, parameters: Parameters, dtype: torch.dtype, seed: int
    ) -> None:
        self._quant_config, self._dtype, self._seed = quant_config, dtype, seed
        self._never_quantised = {m.name for m in parameters.matrices if m.role != "projection"}

    def vector(self, vector: VectorParameter) -> Tensor:
        shape, generator = vector.shape, self._generator(vector.name, 0)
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
        if name in self._never_quantised or self._quant_config.excludes(name):
            return source
        return self._quant_config.imitate(name, source)

    def _generator(self, name: str, block: int) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name} {block}".encode()))
