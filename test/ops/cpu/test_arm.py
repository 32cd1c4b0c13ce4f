"""Which Arm build a core gets, and small forms of the tests that are too large to emulate."""

import pytest
import torch

from chitu.ops import select
from support import arm
from support.checkpoints import random_model, save_byte_tokenizer
from support.engine import LocalEngine, as_table, oracle_logprobs, request
from support.matrices import packed, weights_in
from support.sequences import Sequences

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(arm.missing()), reason=str(arm.missing()))]


@pytest.mark.parametrize(
    ("core", "builds"),
    [
        ("cortex-a53", ["generic"]),
        ("neoverse-n1", ["neon_dot", "generic"]),
        ("max", ["neon_bf16", "neon_dot", "generic"]),
    ],
)
def test_a_core_is_offered_the_builds_that_it_runs(core, builds):
    with arm.emulated("generic", core) as module:
        assert module.supported_builds() == builds
        assert module.expands_quickly


@pytest.mark.parametrize("build", arm.CHECKED, indirect=True)
@pytest.mark.parametrize(
    "format_",
    [torch.float32, torch.float16, torch.bfloat16, "compressed", "fp8", "mxfp4", "int8", "Q4_K"],
)
def test_a_row_has_the_same_bits_in_every_tile(native, one_thread, format_):
    torch.manual_seed(0)
    coarsest = torch.int8 if format_ in ("int8", "Q4_K") else torch.bfloat16
    x, matrices = torch.randn(45, 70), [packed(native, weights_in(format_, 37, 70), None, coarsest)]
    every = native.linear(x, matrices)
    assert one_thread.linear(x[-1:], matrices).equal(every[-1:])
    for rows in range(1, 27):
        assert one_thread.linear(x[:rows], matrices).equal(every[:rows])


@pytest.mark.parametrize("build", arm.CHECKED, indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_attention_has_the_same_bits_for_any_rows(native, one_thread, dtype):
    shape = ([150], 2, 2, 32, range(32, 64), 16, dtype, None)
    expected, sequences, start = Sequences(*shape).whole(one_thread), Sequences(*shape), 0
    for rows in [59, *range(1, 14)]:
        got = sequences.step(native, {0: (start, start + rows)})
        assert got.equal(expected[start : start + rows])
        start += rows


@pytest.mark.parametrize("build", arm.CHECKED, indirect=True)
def test_a_tiny_model(build, monkeypatch, caplog, tmp_path):
    """It agrees with transformers, and in bfloat16 neither chunks nor drafts change a bit."""
    monkeypatch.setattr(select, "chosen_build", lambda: build)
    caplog.set_level("INFO")
    (model := random_model("llama")).save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    prompt, size = list(range(5, 35)), model.config.vocab_size

    def answer(**settings):
        with LocalEngine(tmp_path, **settings) as engine:
            [output] = engine.run(request(prompt, 6, logprobs=size))
        return output.tokens, as_table(output.logprobs, size)

    tokens, logprobs = answer(dtype="float32")
    assert (logprobs - oracle_logprobs(model, prompt + tokens[:-1])[-6:]).abs().max() < 1e-4
    plain = answer(dtype="bfloat16")
    drafted = answer(dtype="bfloat16", prefill_chunk_size=7, drafter="self", mtp_size=3)
    assert plain[0] == drafted[0] and plain[1].equal(drafted[1])
    assert caplog.text.count(f"native CPU kernels: {build}") == 3
