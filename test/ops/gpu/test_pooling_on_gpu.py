"""Embeddings and scores on the GPU's kernels, against the CPU's."""

import random

import numpy as np
import pytest
import transformers

from chitu.protocol.messages import Pooling
from support.engine import LocalEngine
from support.pooling import pooled, save

pytestmark = pytest.mark.slow

PROMPTS = [random.Random(n).choices(range(4, 96), k=n) for n in (3, 37, 18)]


@pytest.mark.parametrize(
    ("family", "kind", "settings"),
    [
        ("mpnet", "AutoModel", {}),
        ("bert", "AutoModelForSequenceClassification", {}),
        ("modernbert", "AutoModelForSequenceClassification", {}),
        ("qwen3", "AutoModelForCausalLM", {"models.task": "score"}),
    ],
)
def test_it_agrees_with_the_cpu(graphs, tmp_path, family, kind, settings):
    save(tmp_path, family, getattr(transformers, kind), num_labels=1, num_hidden_layers=2)
    ours, theirs = (
        pooled(
            LocalEngine(tmp_path, dtype="float32", **settings, **where),
            PROMPTS,
            [Pooling(second=2)] * len(PROMPTS),
        )
        for where in ({"attn_type": "triton", "full_warmup": False}, {"device": "cpu"})
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
