"""Drafts are right where they should be, and never change the output."""

import pytest
import torch
from llguidance import LLMatcher

from chitu.engine import startup
from chitu.errors import ChituError
from chitu.protocol.messages import Sampling, Vocabulary
from chitu.runner.drafters import mtp
from chitu.runner.state import Draft, Drafter
from support.checkpoints import (
    edit_tensors,
    mtp_layer,
    random_model,
    save_checkpoint,
    save_with_mtp,
)
from support.engine import GREEDY, SMOL, LocalEngine, request

PROMPT = list(range(30, 97))
SEEDED = Sampling(temperature=0.8, top_p=0.9, seed=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("model"))


@torch.no_grad()
def reference_drafts(scratch, tokens, drafts):
    """The logits of each draft after `tokens`, from transformers' block on projected inputs."""
    main, (tensors, block) = random_model("deepseek_v3"), mtp_layer(scratch)

    def weight(name):
        return tensors[f"model.layers.3.{name}.weight"]

    hidden, logits = main.model(torch.tensor([tokens[:-1]])).last_hidden_state, []
    for count in range(len(drafts)):
        embedded = main.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]]))
        halves = [(embedded, "enorm"), (hidden, "hnorm")]
        both = torch.cat([torch.rms_norm(x, [128], weight(norm), 1e-6) for x, norm in halves], 2)
        last = block.model(inputs_embeds=both @ weight("eh_proj").T).last_hidden_state[:, -1:]
        hidden = torch.cat([hidden, last], 1)
        logits.append(main.lm_head(last)[0, 0])
    return torch.stack(logits)


@pytest.mark.parametrize("mla_absorb", ["none", "absorb-without-precomp", "absorb"])
def test_mtp_logits_match_the_reference(folder, tmp_path, monkeypatch, mla_absorb):
    """Cold in chunks, and then on a cached prefix whose next token differs."""
    rounds, sample_drafts = {}, mtp.sample_drafts

    def spy(ops, logits, states, accepted, depth):
        tokens = sample_drafts(ops, logits, states, accepted, depth)
        for state in states:
            place = (state, state.length + 1 + int(accepted))
            rounds.setdefault(place, []).append((logits[0].clone(), int(tokens)))
        return tokens

    monkeypatch.setattr(mtp, "sample_drafts", spy)
    settings = {"mtp_size": 4, "prefill_chunk_size": 29, "mla_absorb": mla_absorb}
    engine = LocalEngine(folder, dtype="float32", **settings)
    engine.run(request(PROMPT, 7))
    [warm] = engine.run(request([*PROMPT[:48], 5, 6], 7))
    assert warm.cached_tokens == 32 and max(map(len, rounds.values())) == 3
    for (state, length), seen in rounds.items():
        logits, drafts = zip(*seen, strict=True)
        expected = reference_drafts(tmp_path, state.buffer[:length].tolist(), list(drafts))
        assert (torch.stack(logits) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("right", [0, 1, 3])
def test_accepting_none_some_or_all(folder, monkeypatch, sampling, overlap, right):
    asked = request(PROMPT, 41, sampling, logprobs=2)
    [expected] = LocalEngine(folder).run(asked)
    truth = PROMPT + expected.tokens

    def scripted(ops, logits, states, accepted, depth):
        token = truth[states[0].length + 1 + int(accepted) + depth]
        return torch.tensor([(token + (depth >= right)) % 256])

    monkeypatch.setattr(mtp, "sample_drafts", scripted)
    engine = LocalEngine(folder, mtp_size=4, schedule_overlap=overlap)
    assert engine.run(asked) == [expected]
    assert engine.load.accepted_drafts == 40 * right // (right + 1)
    assert (engine.load.accepted_drafts == engine.load.proposed_drafts) == (right == 3)

    stop = next(t for i, t in enumerate(expected.tokens) if i > 5 and t not in expected.tokens[:i])
    [stopped] = engine.run(request(PROMPT, 41, sampling, stop_tokens=frozenset([stop])))
    assert stopped.tokens == expected.tokens[: expected.tokens.index(stop) + 1]


@pytest.mark.parametrize("overlap", [False, True])
def test_the_runner_takes_any_drafter(tmp_path, monkeypatch, overlap):
    asked = request(PROMPT, 13, SEEDED, logprobs=1)
    [expected] = LocalEngine(save_checkpoint(tmp_path, "llama")).run(asked)
    truth = PROMPT + expected.tokens

    class Oracle(Drafter):
        def needs_host(self, states, costs):
            return True

        def draft_on_host(self, states, costs):
            return {state: Draft(truth[state.length :][:3]) for state in states}

    monkeypatch.setattr(startup, "_build_drafter", lambda *_: Oracle())
    engine = LocalEngine(tmp_path, drafter="ngram", mtp_size=4, schedule_overlap=overlap)
    assert engine.run(asked) == [expected]
    assert engine.load.accepted_drafts == engine.load.proposed_drafts == 9


def test_a_true_mtp_layer_is_accepted_even_when_sampling(tmp_path):
    def transparent(tensors):
        """No block adds anything, so the model and its MTP layer both map a token to its logits."""
        layer = "model.layers.3."
        return {
            k: v * 0 if "o_proj" in k or "down_proj" in k else v for k, v in tensors.items()
        } | {
            layer + "enorm.weight": torch.ones(128),
            layer + "eh_proj.weight": torch.eye(128, 256),
            layer + "shared_head.norm.weight": tensors["model.norm.weight"].clone(),
        }

    edit_tensors(save_with_mtp(tmp_path), transparent)
    engine = LocalEngine(tmp_path, mtp_size=3, dtype="float32")
    engine.run(request(PROMPT, 61, SEEDED), request(PROMPT[:9], 31, GREEDY))
    assert engine.load.accepted_drafts == engine.load.proposed_drafts == 60


@pytest.mark.parametrize("overlap", [False, True])
def test_mtp_drafts_between_forced_tokens_in_a_small_pool(folder, overlap):
    """So hot that the noise, which drafts share, gets many accepted even from random weights."""
    vocabulary = Vocabulary(256, (folder / "tokenizer.json").read_text(), (1,))
    grammar = LLMatcher.grammar_from_regex(r"([\x02-\x7f]{7}and then){4}")
    fields = {"grammar": grammar, "stop_tokens": frozenset([1]), "logprobs": 2}
    requests = [request(PROMPT, 70, Sampling(temperature=4, choice=i), **fields) for i in range(6)]
    expected = LocalEngine(folder, vocabulary, jump_forward=False).run(*requests)
    assert {output.finish for output in expected} == {"stop"}

    cramped = {"max_total_tokens": 256, "conservativeness": 0, "schedule_overlap": overlap}
    engine = LocalEngine(folder, vocabulary, mtp_size=4, **cramped)
    outputs = engine.run(*requests)
    assert [(o.tokens, o.logprobs) for o in outputs] == [(o.tokens, o.logprobs) for o in expected]
    assert engine.load.preemptions and engine.load.accepted_drafts > 20


def test_an_mtp_layer_from_a_path_of_its_own(folder, tmp_path, monkeypatch):
    main = save_checkpoint(tmp_path / "main", "deepseek_v3")
    with pytest.raises(ChituError, match=r"lacks its MTP layer .* infer\.mtp_path"):
        LocalEngine(main, drafter="mtp")
    with pytest.raises(ChituError, match="holds no MTP layer"):
        LocalEngine(main, mtp_size=2, mtp_path=str(main))
    tensors, _ = mtp_layer(tmp_path / "draft", number=0)
    edit_tensors(tmp_path / "draft", lambda _: tensors)

    seen = []
    monkeypatch.setattr(mtp, "sample_drafts", lambda ops, logits, *_: seen.append(logits) or 0)
    LocalEngine(main, mtp_size=2, mtp_path=str(tmp_path / "draft")).run(request(PROMPT, 3))
    LocalEngine(folder, mtp_size=2).run(request(PROMPT, 3))
    assert len(seen) == 2 and seen[0].equal(seen[1])


def test_a_model_without_mtp_says_so(tmp_path, caplog):
    engine = LocalEngine(save_checkpoint(tmp_path, "llama"), drafter="mtp", mtp_size=3)
    engine.run(request([7] * 30, 20))
    assert engine.load.proposed_drafts == 0 and "no MTP layer" in caplog.text


def test_a_drafter_with_no_room_says_so(folder, caplog):
    LocalEngine(folder, drafter="ngram", mtp_size=1)
    assert "drafts nothing" in caplog.text


@pytest.mark.slow
def test_ngram_drafts_copy_a_repeat():
    verse = list(range(2000, 2020))
    asked = request(verse * 3 + verse[:4], 37, logprobs=1)
    engine = LocalEngine(SMOL, drafter="ngram", mtp_size=10)
    assert engine.run(asked) == LocalEngine(SMOL).run(asked)
    assert engine.steps == 5


def test_ngram_recalls_only_what_the_same_key_and_salt_asked(tmp_path):
    engine = LocalEngine(save_checkpoint(tmp_path, "llama"), drafter="ngram", mtp_size=5)

    def accepted(*keys):
        before = engine.load.accepted_drafts
        engine.run(request(PROMPT, 41, SEEDED, extra_keys=keys))
        return engine.load.accepted_drafts - before

    assert accepted("ann") < 3 and accepted("ann") > 28
    assert accepted("bob") < 3 and accepted("ann", "salt") < 3
    engine.engine.scheduler.flush_cache("ann")
    assert accepted("ann") < 3 and accepted("ann", "salt") < 3 and accepted("bob") > 28


def test_ngram_recalls_nothing_without_a_prefix_cache(tmp_path):
    engine = LocalEngine(save_checkpoint(tmp_path, "llama"), drafter="ngram", prefix_cache=False)
    for _ in range(2):
        engine.run(request(PROMPT, 41, SEEDED))
    assert engine.load.accepted_drafts < 3
