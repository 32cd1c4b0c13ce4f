"""Embeddings and scores on the GPU's kernels, against the CPU's."""

import random

import numpy as np
import pytest
import transformers

from chitu.engine import self_check
from chitu.engine.self_check import check_gpu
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


def test_it_passes_the_check_at_its_start_and_stays_close_in_bfloat16(
    graphs, tmp_path, monkeypatch
):
    monkeypatch.setattr(self_check, "check_gpu", check_gpu)
    monkeypatch.setattr(self_check, "_ROW_COUNTS", (1, 17))
    kind = transformers.AutoModelForSequenceClassification
    save(tmp_path, "bert", kind, num_labels=1, num_hidden_layers=1, max_position_embeddings=40)
    ours, theirs = (
        pooled(LocalEngine(tmp_path, **where), PROMPTS, [Pooling(second=2)] * len(PROMPTS))
        for where in ({"attn_type": "triton"}, {"device": "cpu"})
    )
    np.testing.assert_allclose(ours, theirs, atol=0.02, rtol=0)
