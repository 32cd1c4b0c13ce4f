"""Vision towers on the GPU ops."""

from unittest.mock import Mock

import pytest

pytest.importorskip("transformers")
pytest.importorskip("PIL")

import numpy as np
import torch

from chitu.engine import startup
from chitu.ops.gpu.select import _with_library
from chitu.protocol.messages import Image
from support.engine import LocalEngine, as_table, request
from support.gpus import Dataless, engines_on, no_waiting
from support.images import VOCABULARY, VisionModel

pytestmark = pytest.mark.slow

FAMILIES = ["idefics3", "gemma3", "qwen3_vl"]
SMALL = {"attn_type": "triton", "max_reqs": 2, "max_seq_len": 64, "max_total_tokens": 512}
SMALL |= {"cuda_graph_bs": [1], "cuda_graph_tokens": []}
LEVELS = np.tile(np.linspace(-1, 1, 256, dtype=np.float32), (3, 1))


def asking(family):
    """A request with one small image, and transformers' inputs for it."""
    height, width, length = (16, 24, 6) if family == "qwen3_vl" else (24, 24, 16)
    codes = np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)
    place = {"start": 2, "length": length, "bidirectional": family == "gemma3"}
    content = {"digest": b"0", "pixels": codes.tobytes(), "levels": LEVELS.tobytes()}
    image = Image(height=height, width=width, **place, **content)
    prompt, pixels = [5, 257, *[256] * length, 258], torch.from_numpy(LEVELS[0][codes])
    inputs = {"input_ids": torch.tensor([prompt]), "pixel_values": pixels[None]}
    if family == "idefics3":
        inputs["pixel_values"] = pixels[None, None]
    elif family == "qwen3_vl":  # by token, then by patch; each patch has two equal frames
        patches = pixels.view(3, 1, 2, 2, 4, 3, 2, 4).permute(2, 5, 3, 6, 0, 1, 4, 7)
        inputs["pixel_values"] = patches.repeat_interleave(2, 5).reshape(24, -1)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 6]])
    return request(prompt, 2, images=(image,), logprobs=VOCABULARY), inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers(graphs, tmp_path, family):
    model, (asked, inputs) = VisionModel(tmp_path, family), asking(family)
    engine = LocalEngine(tmp_path, **SMALL, dtype="float32", full_warmup=False)
    [output] = engine.run(asked)
    assert output.finish == "length", output.error
    expected = model.logprobs(inputs, output.tokens[:-1])[-2:]
    assert (as_table(output.logprobs, VOCABULARY) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_host_never_waits_for_it(tmp_path, monkeypatch, family):
    build_runner, layers = startup.build_runner, []

    def guarded(*parts):
        run = build_runner(*parts)

        def start(step):
            layers.extend(work.end - work.start for work in step.tower)
            with no_waiting():
                return run(step)

        return start

    VisionModel(tmp_path, family)
    monkeypatch.setattr(startup, "build_runner", guarded)
    monkeypatch.setattr("chitu.weights.source.Source.pieces", lambda *_: [])
    with engines_on(Dataless, "cuda"):
        engine = LocalEngine(tmp_path, **SMALL, dtype="bfloat16", prefill_chunk_size=2)
        assert len(engine.run(asking(family)[0])[0].tokens) == 2
    assert len(layers) > 1


def test_attention_both_ways_is_kept_from_a_library():
    library, own, args = Mock(), Mock(), Mock(soft_cap=0.0, causal=False)
    args.part.max_spans = None
    _with_library(library, own, Mock(soft_cap=0.0, causal=True), args, None)
    assert own.called and not library.called
