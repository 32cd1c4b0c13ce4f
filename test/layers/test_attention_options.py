"""Attention's options against their definition, on the reference ops."""

import numpy as np
import pytest
import torch

from chitu.distributed.group import Group
from chitu.layers.attention import Attention, AttentionNames
from chitu.ops.encoding import FLOATS, Encoded
from chitu.ops.reference import Ops
from chitu.ops.types import Batch, PagedCache
from chitu.weights.parameters import Parameters

TOKENS, HEADS, HEAD_DIM, HIDDEN = 12, 4, 8, 32


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("soft_cap", [None, 0.5])
@pytest.mark.parametrize("sinks", [False, True])
def test_options_combine(sinks, soft_cap, window, causal):
    ops, parameters, generator = Ops(), Parameters(), torch.Generator().manual_seed(0)
    attention = Attention(
        *(ops, parameters, Group()),
        hidden_size=HIDDEN,
        num_heads=HEADS,
        num_kv_heads=HEADS,
        head_dim=HEAD_DIM,
        names=AttentionNames(),
        rotary=None,
        sinks=sinks,
        soft_cap=soft_cap,
        window=window,
        causal=causal,
    )
    weights = torch.randn(4, HIDDEN, HIDDEN, generator=generator) * HIDDEN**-0.5
    for matrix, weight in zip(parameters.matrices, weights, strict=True):
        matrix.value = ops.matrix(matrix.shape, FLOATS[torch.float32], torch.float32, None)
        matrix.value.write_rows(0, Encoded(weight))
    x = torch.randn(TOKENS, HIDDEN, generator=generator)

    q, k, v = (x @ weights[:3].mT).unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2)
    scores = q @ k.mT * HEAD_DIM**-0.5
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    positions = torch.arange(TOKENS, dtype=torch.int32)
    distance = positions[:, None] - positions
    hidden = (distance.abs() >= (window or TOKENS)) | ((distance < 0) & causal)
    exponentials = scores.exp().masked_fill(hidden, 0)
    totals = exponentials.sum(-1, keepdim=True)
    if sinks:
        attention.sinks.value = torch.randn(HEADS, generator=generator)
        totals += attention.sinks.value.exp()[:, None, None]
    expected = (exponentials / totals @ v).transpose(0, 1).flatten(1) @ weights[3].T

    table = np.zeros((1, 1), np.int32)
    cache = PagedCache(torch.zeros(1, HEADS, 16, 2 * HEAD_DIM), torch.from_numpy(table), table)
    batch = Batch(positions, positions, torch.zeros_like(positions), {attention.state.name: cache})
    torch.testing.assert_close(attention(x, batch), expected)
