"""A prompt's KV goes from one engine to another, both inside this process."""

import threading

import pytest
from msgspec.structs import replace

from chitu.kv_transfer import transports
from chitu.protocol.messages import Sampling
from chitu.runner.drafters import mtp
from support.checkpoints import save_checkpoint, save_with_mtp
from support.engine import LocalEngine, join, nothing_yet, request
from support.pair import Pair, continued
from support.server import wait_until

ASKED = [
    request(range(30, 30 + length), 12, Sampling(temperature=3, seed=length), logprobs=1)
    for length in (1, 15, 16, 17, 70, 71)
]


def bits(outputs):
    return [(output.tokens, output.logprobs, output.finish) for output in outputs]


@pytest.mark.parametrize(
    ("family", "changes", "prefill", "decode"),
    [
        ("llama", {}, {"page_size": 5, "prefill_chunk_size": 9}, {"schedule_overlap": True}),
        ("llama", {}, {"pp_size": 2}, {"cache_type": "skew", "drafter": "ngram", "mtp_size": 3}),
        ("llama", {}, {}, {"pp_size": 2, "num_blocks": 7, "conservativeness": 0}),  # it preempts
        ("mistral", {}, {"prefill_chunk_size": 20}, {"num_blocks": 4, "prefill_chunk_size": 8}),
        (  # a full layer beside a windowed one
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
            {"cache_type": "skew"},
            {"window_cache_ratio": 0.1},
        ),
    ],
)
def test_the_bits_are_those_of_one_engine(tmp_path, monkeypatch, family, changes, prefill, decode):
    monkeypatch.setattr(transports, "MAX_REPLY_BYTES", 3000)
    expected = bits(LocalEngine(save_checkpoint(tmp_path, family, **changes)).run(*ASKED))
    with Pair(tmp_path, prefill, decode) as pair:
        for _ in ("cold", "warm"):
            assert bits(pair.run(*ASKED)) == expected
        assert pair.decode.load.fetched_bytes
        assert bool(pair.decode.load.prefilled_tokens) <= bool(pair.decode.load.preemptions)


@pytest.mark.parametrize(
    ("family", "prefill", "decode", "both"),
    [
        ("llama", {"tp_size": 4}, {}, {}),  # each head is on two ranks
        ("llama", {"pp_size": 2}, {"tp_size": 2}, {}),
        ("deepseek_v3", {"tp_size": 2}, {"pp_size": 2}, {"mla_absorb": "none"}),
        ("deepseek_v3", {"dp_size": 2}, {"tp_size": 2}, {"mtp_size": 2}),
    ],
)
@pytest.mark.slow
def test_between_different_layouts(tmp_path, family, prefill, decode, both):
    folder = save_checkpoint(tmp_path, family) if family == "llama" else save_with_mtp(tmp_path)
    expected = LocalEngine(folder, dtype="float32", **both).run(*ASKED[2:5])
    with Pair(folder, prefill, decode, dtype="float32", **both) as pair:
        for ours, theirs in zip(pair.run(*ASKED[2:5]), expected, strict=True):
            assert ours.tokens == theirs.tokens
            values = ([entry.value for entry in each.logprobs] for each in (ours, theirs))
            assert next(values) == pytest.approx(next(values), abs=1e-4)


def test_the_mtp_layers_cache_moves_too(tmp_path, monkeypatch):
    """Its drafts after the transfer are those that one engine makes at the same places."""
    drafts, sample_drafts = [{}, {}], mtp.sample_drafts

    def spy(ops, logits, states, accepted, depth):
        for state in states:
            drafts[-1][state.length + int(accepted), depth] = logits.clone()
        return sample_drafts(ops, logits, states, accepted, depth)

    monkeypatch.setattr(mtp, "sample_drafts", spy)
    asked = request(range(30, 100), 9)
    LocalEngine(save_with_mtp(tmp_path), mtp_size=2).run(asked)
    drafts.reverse()
    with Pair(tmp_path, mtp_size=2) as pair:
        pair.run(asked)
    alone, split = drafts
    assert len(both := alone.keys() & split.keys()) > 3
    assert all(alone[place].equal(split[place]) for place in both)


def test_cached_pages_are_not_sent(tiny):
    per_token = 2 * 2 * 64 * 2  # layers, heads, channels and bytes
    with Pair(tiny) as pair:
        pair.run(request(range(70), 2))
        assert pair.decode.load.fetched_bytes == 70 * per_token
        pair.run(request([*range(50), *range(20)], 2), request(range(64), 2))
        assert pair.decode.load.fetched_bytes == (70 + 70 - 48) * per_token


def test_kv_that_is_gone_is_an_error_and_no_token(tiny):
    with Pair(tiny) as pair:
        pair.release(first := pair.run_prefill(ASKED[-1]))
        [output] = pair.decode.run(continued(ASKED[-1], first))
        assert (output.tokens, output.finish) == ([], "error")
        assert "no longer has this KV" in output.error
        assert pair.decode.load.cache_usage == 0


def test_workers_that_differ_exchange_nothing(tiny):
    with Pair(tiny, decode={"float_16bit_variant": "float16"}) as pair:
        [output] = pair.decode.run(continued(ASKED[-1], pair.run_prefill(ASKED[-1])))
        assert "differ in model, format or wire version" in output.error


def test_what_arrives_after_an_abort_touches_nothing(tiny, monkeypatch):
    read, held_back, done = transports.ZmqTransport.read, threading.Event(), threading.Event()

    def late(*arguments):
        monkeypatch.undo()
        held_back.wait()
        try:
            read(*arguments)
        finally:
            done.set()

    other = request(range(100, 170), 12, logprobs=1)
    expected = bits(LocalEngine(tiny).run(other))
    with Pair(tiny, decode={"num_blocks": 6}) as pair:
        monkeypatch.setattr(transports.ZmqTransport, "read", late)
        engine = pair.decode.engine
        engine.scheduler.add(replace(continued(ASKED[-1], pair.run_prefill(ASKED[-1])), id=7), 0)
        assert not engine.step() and pair.decode.load.cache_usage > 0.5
        wait_until(lambda: transports.ZmqTransport.read is read)
        engine.scheduler.remove(7)
        engine.scheduler.add(replace(other, id=8), 0)  # it gets the same pages
        whole = nothing_yet()
        while not engine.scheduler.idle:
            for output in engine.step():
                join(whole, output)
                held_back.set()
                done.wait()
        assert bits([whole]) == expected
