"""The reference ops as the interface of every back end, and as a specification."""

import inspect
from pkgutil import resolve_name

import pytest
import torch
from torch.testing import assert_close

from chitu.ops.reference import Ops
from chitu.ops.types import Batch
from support.sequences import Sequences

OPS = [name for name, _ in inspect.getmembers(Ops, inspect.isfunction)]


def defaults(method):
    return [parameter.default for parameter in inspect.signature(method).parameters.values()]


@pytest.mark.parametrize("name", ["chitu.ops.cpu.kernels:CpuOps", "chitu.ops.gpu.kernels:GpuOps"])
def test_a_back_end_overrides_every_op_and_keeps_its_defaults(name):
    """An op that it inherited would silently run in plain torch. mypy checks the types."""
    if "gpu" in name:
        pytest.importorskip("triton")
    back_end = resolve_name(name)
    for op in OPS:
        ours, theirs = getattr(back_end, op), getattr(Ops, op)
        assert ours is not theirs or op in Ops.COMPOSITE, op
        assert defaults(ours) == defaults(theirs), op


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("causal", [True, False])
def test_soft_capped_attention_is_the_plain_formula(window, causal):
    length, cap, ops = 70, 1.5, Ops()
    sequences = Sequences([length], 1, 1, 4, range(4, 8), 7, torch.float32, window)
    sequences.how += (cap, causal)
    [q], [entries] = sequences.queries, sequences.entries
    keys, values = entries[:, 0].chunk(2, 1)
    positions = torch.arange(length)
    age = positions[:, None] - positions
    visible = (age.abs() < (window or length)) & ((age >= 0) | (not causal))
    scores = cap * (q[:, 0] @ keys.T / 2 / cap).tanh()
    expected = scores.where(visible, -torch.inf).softmax(1) @ values
    assert_close(sequences.whole(ops)[:, 0], expected)

    batch, how = Batch(positions, positions, 0 * positions, {}), sequences.how
    partial = ops.attend_with_lse(q, batch, sequences.cache, *how[:3], None, *how[3:])
    assert_close(partial.y[:, 0], expected)
