"""The gated delta net: a short convolution, and then a recurrent state for each head."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, all_reduce
from chitu.layers.norm import RMSNorm
from chitu.ops.reference import Ops
from chitu.ops.types import Batch, WithHistory
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    hidden_size: int
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv_kernel_size: int


class GatedDeltaNet:
    heads = None

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        group: Group,
        config: DeltaNetConfig,
        eps: float,
        rewind: int,
    ) -> None:
        """`rewind` is how many of a step's rows may be rejected as drafts."""
        self.ops, self.group, self.rewind, c = ops, group, rewind, config
        keys, values = (c.num_k_heads, c.head_k_dim), (c.num_v_heads, c.head_v_dim)
        own, shapes = group.shard(c.num_v_heads), [keys, keys, values]
        *firsts, channels = accumulate((heads * width for heads, width in shapes), initial=0)
        rows = [
            range(first + part.start, first + part.stop)
            for first, part in zip(firsts, (group.shard(*shape) for shape in shapes), strict=True)
        ]
        inputs = [
            parameters.part(
                f"in_proj_{name}", parameters.shard("in_proj_qkv", (channels, c.hidden_size), part)
            )
            for name, part in zip("qkv", rows, strict=True)
        ]
        z = parameters.matrix("in_proj_z", c.num_v_heads * c.head_v_dim, c.hidden_size)
        inputs.append(z.keep_outputs(group.shard(*values)))
        for name in ("in_proj_a", "in_proj_b"):
            gate = parameters.matrix(name, c.num_v_heads, c.hidden_size, role="plain")
            inputs.append(gate.keep_outputs(own))
        self.in_proj, self.split_sizes = Linear(ops, *inputs), [each.shape[0] for each in inputs]
        self.conv_weight = parameters.vector(
            "conv1d.weight",
            channels,
            1,
            c.conv_kernel_size,
            prepare=lambda all_: torch.cat([all_[part.start : part.stop, 0] for part in rows]).T,
        )
        self.rates = [parameters.vector(n, c.num_v_heads, part=own) for n in ("A_log", "dt_bias")]
        self.norm = RMSNorm(ops, parameters.under("norm"), c.head_v_dim, eps)
        out = parameters.matrix("out_proj", c.hidden_size, c.num_v_heads * c.head_v_dim)
        self.out_proj = Linear(ops, out.keep_inputs(group.shard(*values)))
        self.working_width = 3 * sum(self.split_sizes)

        def state(name: str, heads: int, width: int, kept: int) -> PagedState:
            shard, window = group.shard(heads), max(c.conv_kernel_size, rewind + 1)
            return PagedState(
                parameters.prefix + name, (len(shard), width), window, shard.start, kept=kept
            )

        self.conv_states = [
            state(f"unmixed {name}", *shape, c.conv_kernel_size - 1 + rewind)
            for name, shape in zip("qkv", shapes, strict=True)
        ]
        # The state lags by `rewind` tokens, whose inputs wait here until they are certain.
        self.pending = [
            state("k", *keys, rewind),
            state("v", *values, rewind),
            state("gates", c.num_v_heads, 2, rewind),
        ]
        self.ssm_state = state("memory", c.num_v_heads, (c.head_k_dim + 1) * c.head_v_dim, 1)
        self.states = [*self.conv_states, *self.pending, self.ssm_state]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, caches, convolved = self.ops, batch.caches, []
        *inputs, z, a, b = self.in_proj(x).split_with_sizes(self.split_sizes, 1)
        conv_weights = self.conv_weight.value.split_with_sizes(self.split_sizes[:3], 1)
        for part, weights, state in zip(inputs, conv_weights, self.conv_states, strict=True):
            recent = WithHistory(part.unflatten(1, state.shape), caches[state.name])
            convolved.append(ops.causal_conv1d(recent, weights, batch))
            ops.write_kv(recent.x, batch, recent.past, channel=0)
        q, *rest = [*convolved, ops.concat(a[..., None], b[..., None])]
        k, v, gates = map(WithHistory, rest, (caches[state.name] for state in self.pending))
        rates, ssm_states = (self.rates[0].value, self.rates[1].value), caches[self.ssm_state.name]
        y = self.norm(ops.delta_rule(q, k, v, gates, rates, batch, ssm_states, self.rewind))
        for recent in (k, v, gates):
            ops.write_kv(recent.x, batch, recent.past, channel=0)
        ops.apply_gate(y, z.view_as(y), silu=True)
        return all_reduce(ops, self.group, self.out_proj(y.flatten(1)))
