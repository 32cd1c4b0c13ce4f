"""The gated delta net: a short convolution, and then a memory of fixed size for each head."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, summed
from chitu.layers.norm import RMSNorm
from chitu.ops.interface import Batch, Ops, Recent
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class DeltaSizes:
    hidden: int
    key_heads: int
    value_heads: int
    key: int
    value: int
    taps: int


class DeltaNet:
    heads = None

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        group: Group,
        sizes: DeltaSizes,
        eps: float,
        rewind: int,
    ) -> None:
        """`rewind` is how many of a step's rows may be taken back."""
        self.ops, self.group, self.rewind, s = ops, group, rewind, sizes
        keys, values = (s.key_heads, s.key), (s.value_heads, s.value)
        own, shapes = group.shard(s.value_heads), [keys, keys, values]
        *firsts, channels = accumulate((heads * width for heads, width in shapes), initial=0)
        rows = [
            range(first + part.start, first + part.stop)
            for first, part in zip(firsts, (group.shard(*shape) for shape in shapes), strict=True)
        ]
        inputs = [
            parameters.part(
                f"in_proj_{name}", parameters.cut("in_proj_qkv", (channels, s.hidden), part)
            )
            for name, part in zip("qkv", rows, strict=True)
        ]
        z = parameters.matrix("in_proj_z", s.value_heads * s.value, s.hidden)
        inputs.append(z.keep_outputs(group.shard(*values)))
        for name in ("in_proj_a", "in_proj_b"):
            inputs.append(
                parameters.matrix(name, s.value_heads, s.hidden, role="plain").keep_outputs(own)
            )
        self.inputs, self.widths = Linear(ops, *inputs), [each.shape[0] for each in inputs]
        self.taps = parameters.vector(
            "conv1d.weight",
            channels,
            1,
            s.taps,
            prepare=lambda all_: torch.cat([all_[part.start : part.stop, 0] for part in rows]).T,
        )
        self.rates = [parameters.vector(n, s.value_heads, part=own) for n in ("A_log", "dt_bias")]
        self.norm = RMSNorm(ops, parameters.under("norm"), s.value, eps)
        out = parameters.matrix("out_proj", s.hidden, s.value_heads * s.value)
        self.out = Linear(ops, out.keep_inputs(group.shard(*values)))
        self.working_width = 3 * sum(self.widths)

        def state(name: str, heads: int, width: int, kept: int) -> PagedState:
            share, window = group.shard(heads), max(s.taps, rewind + 1)
            return PagedState(
                parameters.prefix + name, (len(share), width), window, share.start, kept=kept
            )

        self.unmixed = [
            state(f"unmixed {name}", *shape, s.taps - 1 + rewind)
            for name, shape in zip("qkv", shapes, strict=True)
        ]
        self.pending = [
            state("k", *keys, rewind),
            state("v", *values, rewind),
            state("gates", s.value_heads, 2, rewind),
        ]
        self.memory = state("memory", s.value_heads, (s.key + 1) * s.value, 1)
        self.states = [*self.unmixed, *self.pending, self.memory]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, caches, mixed = self.ops, batch.caches, []
        *inputs, z, a, b = self.inputs(x).split_with_sizes(self.widths, 1)
        taps = self.taps.value.split_with_sizes(self.widths[:3], 1)
        for part, weights, state in zip(inputs, taps, self.unmixed, strict=True):
            recent = Recent(part.unflatten(1, state.shape), caches[state.name])
            mixed.append(ops.convolve(recent, weights, batch))
            ops.write_kv(recent.x, batch, recent.past, channel=0)
        q, *rest = [*mixed, ops.concat(a[..., None], b[..., None])]
        k, v, gates = map(Recent, rest, (caches[state.name] for state in self.pending))
        rates, memories = (self.rates[0].value, self.rates[1].value), caches[self.memory.name]
        y = self.norm(ops.delta_rule(q, k, v, gates, rates, batch, memories, self.rewind))
        for recent in (k, v, gates):
            ops.write_kv(recent.x, batch, recent.past, channel=0)
        ops.gate_by(y, z.view_as(y), silu=True)
        return summed(ops, self.group, self.out(y.flatten(1)))
