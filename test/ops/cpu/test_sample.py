"""The native sampler against the reference, and both against the distribution they should have."""

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from chitu.ops.reference import Ops
from support.draws import FILTERS, draws


@pytest.mark.parametrize("filters", [*FILTERS, {"temperature": 0}, {"top_k": 5000}])
@pytest.mark.parametrize("vocabulary", [1, 19, 1003])
def test_sample_matches_the_reference(native, filters, vocabulary):
    torch.manual_seed(0)
    logits = (torch.randn(200, vocabulary + 3) * 2 - 20)[:, :vocabulary]
    logits[:, 3::7] = -torch.inf
    how = draws(200, **filters)
    assert native.sample(logits, how).equal(Ops().sample(logits, how))


@pytest.mark.parametrize("filters", FILTERS)
def test_tokens_follow_the_distribution_of_transformers(native, filters):
    torch.manual_seed(0)
    logits, count = torch.randn(1, 37), 40_000
    warpers = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    warp = LogitsProcessorList(warpers[name](value) for name, value in filters.items())
    expected = warp(None, logits.clone()).softmax(1)[0] * count
    tokens = native.sample(logits.expand(count, -1), draws(count, **filters))
    seen = tokens.bincount(minlength=37)
    assert ((seen - expected).abs() <= 4.5 * expected.sqrt()).all()


@pytest.mark.parametrize(
    "filters", [{"temperature": 1e-40}, {"top_p": 1e-9}, {"temperature": 1e38, "top_k": 1}]
)
def test_extreme_settings_are_greedy(native, filters):
    torch.manual_seed(0)
    logits = torch.randn(20, 100)
    assert native.sample(logits, draws(20, **filters)).equal(logits.argmax(1).int())


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_without_a_finite_top_has_no_token(native, temperature):
    logits = torch.zeros(4, 70)
    logits[0, 33], logits[1, 69], logits[2], logits[3, 7] = torch.nan, torch.inf, -torch.inf, 99
    for ops in (native, Ops()):
        assert ops.sample(logits, draws(4, temperature)).tolist() == [-1, -1, -1, 7]
