"""A vision transformer: patches in, and attention both ways among them."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.attention import Attention, AttentionNames
from chitu.layers.blocks import PreNormBlock, Residual
from chitu.layers.mlp import MLP, MLPNames
from chitu.layers.norm import LayerNorm
from chitu.layers.rotary import Rotary
from chitu.ops.batch import AttentionMetadata, Span
from chitu.ops.reference import Ops
from chitu.ops.types import Activation, Batch, PagedCache
from chitu.weights.parameters import Parameters

_PAGE_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class VisionNames:
    layers: str
    norms: tuple[str, str]
    attention: str
    projections: AttentionNames
    mlp: MLPNames


@dataclass(frozen=True)
class _WholeMLP:
    mlp: MLP

    @property
    def working_width(self) -> int:
        return self.mlp.intermediate_size

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mlp(x)


class VisionEncoder:
    """The blocks of a tower. Every rank that has them has them whole."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        names: VisionNames,
        *,
        depth: int,
        width: int,
        num_heads: int,
        intermediate_size: int,
        activation: Activation,
        eps: float,
        rotary: Rotary | None = None,
    ) -> None:
        self._ops, self._width, self._num_heads = ops, width, num_heads
        self._blocks = []
        for number in range(depth):
            layer = parameters.under(f"{names.layers}.{number}")
            attention = Attention(
                ops,
                layer.under(names.attention),
                Group(),
                hidden_size=width,
                num_heads=num_heads,
                num_kv_heads=num_heads,
                head_dim=width // num_heads,
                names=names.projections,
                rotary=rotary,
                causal=False,
                qkv_bias=True,
                out_bias=True,
            )
            sizes = (width, intermediate_size)
            mlp = MLP(
                ops, layer.under("mlp"), *sizes, activation=activation, names=names.mlp, bias=True
            )
            first, second = (LayerNorm(ops, layer.under(name), width, eps) for name in names.norms)
            self._blocks.append(PreNormBlock(first, attention, second, _WholeMLP(mlp)))
        self.depth, self.working_width = depth, 12 * width + intermediate_size
        # A block's multiplications for each row, and for each pair of rows.
        self.row_products = width * (4 * width + 2 * intermediate_size)
        self.pair_products = 2 * width

    def __call__(self, x: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """The stream after each block, valid until the next. `dtype` is that of keys and values."""
        pages = -(-len(x) // _PAGE_SIZE)
        shape = (pages, self._num_heads, _PAGE_SIZE, 2 * self._width // self._num_heads)
        device, table = self._ops.device, np.arange(pages, dtype=np.int32)[None]
        # No block reads another's keys, so they take turns with one cache.
        cache = PagedCache(x.new_zeros(shape, dtype=dtype), device.upload(table), table)
        caches = {state.name: cache for block in self._blocks for state in block.mixer.states}
        positions = torch.arange(len(x), dtype=torch.int32, device=x.device)
        zeros, metadata = torch.zeros_like(positions), AttentionMetadata(recorded=False)
        metadata.refill([Span(0, 0, len(x))], len(x))
        h = Residual(self._ops, x)
        batch = Batch(zeros, positions, zeros, caches, attn_metadata=metadata)
        for block in self._blocks:
            block(h, batch)
            yield h.value()


def by_token(grid: Tensor, merge: int) -> Tensor:
    """[height, width, ...] as rows, with each token's square of merge × merge together."""
    squares: Tensor = grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
    return squares.transpose(1, 2).flatten(0, 3).contiguous()


def patches_of(pixels: Tensor, size: int, merge: int) -> Tensor:
    """[channels, height, width] as [patches, channels, size × size], in the order of `by_token`."""
    grid = pixels.unflatten(2, (-1, size)).unflatten(1, (-1, size)).permute(1, 3, 0, 2, 4)
    return by_token(grid, merge).flatten(2)
