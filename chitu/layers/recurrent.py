"""Mixers that carry state from token to token: short convolutions, delta nets and Mamba-2."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from chitu.distributed.group import Group
from chitu.layers.linear import Linear, all_reduce, unfuse
from chitu.layers.norm import RMSNorm, ShardedRMSNorm
from chitu.ops.reference import Ops
from chitu.ops.types import Activation, Batch, WithHistory
from chitu.protocol.cache import PagedState
from chitu.weights.parameters import MatrixParameter, Parameters

Heads = tuple[int, int]  # how many a layer has, and the width of each


class _Recurrent:
    """What these mixers share. A rank has whole heads, and all states share their pages."""

    heads = None

    def __init__(
        self, ops: Ops, parameters: Parameters, group: Group, taps: int, rewind: int
    ) -> None:
        """`taps` are the convolution's. `rewind` is how many of a step's rows may be rejected."""
        self.ops, self.parameters, self.group = ops, parameters, group
        self.taps, self.rewind = taps, rewind
        self.states: list[PagedState] = []

    def _state(self, name: str, shape: Heads, kept: int) -> PagedState:
        own, window = self.group.shard(shape[0]), max(self.taps, self.rewind + 1)
        name = self.parameters.prefix + name
        self.states.append(PagedState(name, (len(own), shape[1]), window, own.start, kept=kept))
        return self.states[-1]

    def _own_rows(self, shapes: Sequence[Heads]) -> tuple[list[range], int]:
        """This rank's part of each of these, where one tensor has them in turn; and its size."""
        *firsts, total = accumulate((heads * width for heads, width in shapes), initial=0)
        parts = zip(firsts, (self.group.shard(*shape) for shape in shapes), strict=True)
        return [range(first + part.start, first + part.stop) for first, part in parts], total

    def _declare_conv(self, module: str, inputs: dict[str, Heads], *, bias: bool) -> None:
        rows, channels = self._own_rows(list(inputs.values()))

        def own(whole: Tensor) -> Tensor:
            return torch.cat([whole[part.start : part.stop] for part in rows])

        vector, kept = self.parameters.vector, self.taps - 1 + self.rewind
        shape = (channels, 1, self.taps)
        self.conv_weight = vector(f"{module}.weight", *shape, prepare=lambda w: own(w)[:, 0].T)
        self.conv_bias = vector(f"{module}.bias", channels, prepare=own) if bias else None
        self.conv_states = [self._state(f"unmixed {n}", each, kept) for n, each in inputs.items()]

    def _convolve(
        self, inputs: Sequence[Tensor], batch: Batch, activation: Activation | None
    ) -> list[Tensor]:
        results, end = [], 0
        for x, state in zip(inputs, self.conv_states, strict=True):
            channels = slice(end, end := end + state.elements)
            weights = self.conv_weight.value[:, channels]
            bias = self.conv_bias.value[channels] if self.conv_bias else None
            recent = WithHistory(x.view(len(x), *state.shape), batch.caches[state.name])
            results.append(self.ops.causal_conv1d(recent, weights, batch, bias, activation))
            self.ops.write_kv(recent.x, batch, recent.past, channel=0)
        return results

    def _declare_scan(self, keys: Heads, values: Heads, gates: int) -> None:
        """The state lags by `rewind` tokens, whose inputs wait in `pending` until they are sure."""
        inputs = {"k": keys, "v": values, "gates": (values[0], gates)}
        self.pending = [self._state(name, shape, self.rewind) for name, shape in inputs.items()]
        self.memory = self._state("memory", (values[0], (keys[1] + 1) * values[1]), 1)

    def _with_pending(self, inputs: Sequence[Tensor], batch: Batch) -> list[WithHistory]:
        return [
            WithHistory(x.view(len(x), *state.shape), batch.caches[state.name])
            for x, state in zip(inputs, self.pending, strict=True)
        ]

    def _keep_pending(self, inputs: Sequence[WithHistory], batch: Batch) -> None:
        for recent in inputs:
            self.ops.write_kv(recent.x, batch, recent.past, channel=0)

    def _declare_projections(
        self, inputs: Sequence[MatrixParameter], hidden_size: int, values: Heads, *, bias: bool
    ) -> None:
        self.in_proj, self.split_sizes = Linear(self.ops, *inputs), [m.shape[0] for m in inputs]
        out = self.parameters.matrix("out_proj", hidden_size, values[0] * values[1], bias=bias)
        self.out_proj = Linear(self.ops, out.keep_inputs(self.group.shard(*values)))
        self.working_width = 3 * sum(self.split_sizes)

    def _output(self, y: Tensor) -> Tensor:
        return all_reduce(self.ops, self.group, self.out_proj(y.flatten(1)))


class ShortConv(_Recurrent):
    """LFM2's gated convolution: C × conv(B × x)."""

    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        group: Group,
        channels: Heads,
        taps: int,
        rewind: int,
        *,
        bias: bool,
    ) -> None:
        """The hidden size is given as heads, since those are what ranks divide."""
        super().__init__(ops, parameters, group, taps, rewind)
        (rows, total), size = self._own_rows([channels] * 3), channels[0] * channels[1]
        inputs = unfuse(parameters, "in_proj", (total, size), rows, bias)
        self._declare_projections(inputs, size, channels, bias=bias)
        self._declare_conv("conv", {"x": channels}, bias=bias)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        b, c, x = self.in_proj(x).split_with_sizes(self.split_sizes, 1)
        self.ops.apply_gate(x, b)
        [y] = self._convolve([x], batch, None)
        self.ops.apply_gate(y.flatten(1), c)
        return self._output(y)


@dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    hidden_size: int
    num_k_heads: int
    num_v_heads: int
    head_k_dim: int
    head_v_dim: int
    conv_kernel_size: int
    fused_qkvz: bool = False  # one matrix has each key head's q, k, v and z in turn


class GatedDeltaNet(_Recurrent):
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        group: Group,
        config: DeltaNetConfig,
        eps: float,
        rewind: int,
    ) -> None:
        super().__init__(ops, parameters, group, config.conv_kernel_size, rewind)
        c, own, self.fused = config, group.shard(config.num_v_heads), config.fused_qkvz
        keys, values = (c.num_k_heads, c.head_k_dim), (c.num_v_heads, c.head_v_dim)
        grouped = (c.num_k_heads, c.num_v_heads // c.num_k_heads * c.head_v_dim)  # by key head
        self.widths = [keys[1], keys[1], grouped[1], grouped[1]]

        def projection(module: str, heads: int, width: int) -> MatrixParameter:
            whole = parameters.matrix(module, heads * width, c.hidden_size)
            return whole.keep_outputs(group.shard(heads, width))

        if self.fused:
            inputs = [projection("in_proj_qkvz", c.num_k_heads, sum(self.widths))]
        else:
            rows, total = self._own_rows([keys, keys, values])
            shards = [parameters.shard("in_proj_qkv", (total, c.hidden_size), r) for r in rows]
            inputs = list(map(parameters.part, ("in_proj_q", "in_proj_k", "in_proj_v"), shards))
            inputs.append(projection("in_proj_z", *values))
        for name in ("in_proj_a", "in_proj_b"):
            gate = parameters.matrix(name, c.num_v_heads, c.hidden_size, role="plain")
            inputs.append(gate.keep_outputs(own))
        self._declare_projections(inputs, c.hidden_size, values, bias=False)
        self._declare_conv("conv1d", {"q": keys, "k": keys, "v": grouped}, bias=False)
        self._declare_scan(keys, values, gates=2)
        self.rates = [parameters.vector(n, c.num_v_heads, part=own) for n in ("A_log", "dt_bias")]
        self.norm = RMSNorm(ops, parameters.under("norm"), c.head_v_dim, eps)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        ops, (*inputs, a, b) = self.ops, self.in_proj(x).split_with_sizes(self.split_sizes, 1)
        if self.fused:
            by_head = inputs[0].unflatten(1, (-1, sum(self.widths)))
            inputs = list(by_head.split_with_sizes(self.widths, 2))
        (q, *rest), z = self._convolve(inputs[:3], batch, "silu"), inputs[3]
        k, v, gates = self._with_pending([*rest, ops.concat(a[..., None], b[..., None])], batch)
        rates, memories = (self.rates[0].value, self.rates[1].value), batch.caches[self.memory.name]
        y = self.norm(ops.delta_rule(q, k, v, gates, rates, batch, memories, self.rewind))
        self._keep_pending([k, v, gates], batch)
        by_key_head = (*q.shape[:2], self.widths[3])
        ops.apply_gate(y.view(by_key_head), z.view(by_key_head), "silu")
        return self._output(y)


@dataclass(frozen=True, kw_only=True)
class MambaConfig:
    hidden_size: int
    num_heads: int
    head_dim: int
    num_groups: int  # of heads that share B and C, and are normed together
    state_size: int
    conv_kernel_size: int
    conv_bias: bool
    proj_bias: bool


class Mamba2(_Recurrent):
    def __init__(
        self,
        ops: Ops,
        parameters: Parameters,
        group: Group,
        config: MambaConfig,
        eps: float,
        rewind: int,
    ) -> None:
        super().__init__(ops, parameters, group, config.conv_kernel_size, rewind)
        c, own = config, group.shard(config.num_heads)
        keys, values = (c.num_groups, c.state_size), (c.num_heads, c.head_dim)
        rows, total = self._own_rows([values, values, keys, keys, (c.num_heads, 1)])
        inputs = unfuse(parameters, "in_proj", (total, c.hidden_size), rows, c.proj_bias)
        self._declare_projections(inputs, c.hidden_size, values, bias=c.proj_bias)
        self._declare_conv("conv1d", {"x": values, "B": keys, "C": keys}, bias=c.conv_bias)
        self._declare_scan(keys, values, gates=1)
        self.rates = [
            parameters.vector(n, c.num_heads, part=own) for n in ("A_log", "dt_bias", "D")
        ]
        size = c.num_heads * c.head_dim
        self.norm = ShardedRMSNorm(ops, parameters.under("norm"), size, eps, group, c.num_groups)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        z, *inputs, dt = self.in_proj(x).split_with_sizes(self.split_sizes, 1)
        x, b, c = self._convolve(inputs, batch, "silu")
        keys, values, gates = self._with_pending([b, x, dt], batch)
        a_log, dt_bias, d = (each.value for each in self.rates)
        state = (batch, batch.caches[self.memory.name], self.rewind)
        y = self.ops.mamba_scan(c, keys, values, gates, (a_log, dt_bias, d), *state).flatten(1)
        self._keep_pending([keys, values, gates], batch)
        self.ops.apply_gate(y, z, "silu")
        return self._output(self.norm(y))
