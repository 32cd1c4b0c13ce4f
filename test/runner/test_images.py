"""Images against transformers, from chat to logits, and with the same bits under any load."""

from copy import deepcopy

import pytest
import torch
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model

from chitu import SamplingParams
from chitu.checkpoint.adapter import open_adapter
from chitu.compat.translation import config_for
from chitu.engine.plan import estimate_memory
from chitu.frontend.admission import Admission, Metadata
from chitu.frontend.errors import RequestError, checked
from chitu.frontend.images import Images
from chitu.frontend.request import Chat
from chitu.layers.vision import VisionEncoder
from chitu.runner import images as runner
from support.checkpoints import edit_config, edit_tensors
from support.engine import LocalEngine, as_table, request
from support.images import VOCABULARY, VisionModel, picture, user

pytestmark = pytest.mark.slow

FIRST, SECOND, TALL = picture(0), picture(1), picture(2, 21, 60)
PARTS = ("Compare", FIRST, "with this one,", TALL, "and say what differs. " * 2)


class Subject(VisionModel):
    def __init__(self, folder, family):
        super().__init__(folder, family)
        config = config_for(str(folder))
        with self.engine() as engine:
            self.images = Images(config, engine.ready)
            self._admission = Admission(
                Metadata.load(config.models), engine.ready, 0, images=self.images
            )

    def engine(self, **settings):
        defaults = {"dtype": "float32", "page_size": 8, "max_reqs": 4}
        return LocalEngine(self.folder, **defaults | settings)

    def ask(self, *parts, **params):
        defaults = {"max_tokens": 12, "temperature": 0, "logprobs": 5, "ignore_eos": True}
        params = SamplingParams(logit_bias={256: -100}, **defaults | params)
        chat = checked({"messages": [user(*parts)]}, Chat).conversation()
        return self._admission.admit(chat, params).requests[0]


@pytest.fixture(scope="module", params=["idefics3", "gemma3", "qwen3_vl", "qwen3_5", "qwen3_5_moe"])
def subject(request, tmp_path_factory):
    made = Subject(tmp_path_factory.mktemp("images"), request.param)
    yield made
    made.images.close()


def answer(output):
    return output.tokens, output.logprobs


def test_it_matches_transformers(subject):
    asked = replace(subject.ask(*PARTS), logprobs=VOCABULARY, prompt_logprobs=VOCABULARY)
    inputs = subject.inputs(*PARTS)
    assert asked.prompt == inputs["input_ids"][0].tolist()
    layouts = {"gemma3": {"pp_size": 2}, "qwen3_vl": {"tp_size": 2}, "qwen3_5": {"pp_size": 2}}
    for settings in [{}, layouts.get(subject.family, {"attn_type": "ref"})]:
        with subject.engine(prefill_chunk_size=13, **settings) as engine:
            [output] = engine.run(asked)
        ours = as_table(output.prompt_logprobs + output.logprobs, VOCABULARY)
        assert (ours - subject.logprobs(inputs, output.tokens[:-1])).abs().max() < 1e-4


def test_the_bits_are_the_same_under_any_load(subject):
    requests = [
        subject.ask(*PARTS, max_tokens=40),
        subject.ask(SECOND, "And this?", max_tokens=90),
        request([5, 6, 7, 8] * 10, 90, logprobs=5),
        subject.ask(FIRST, "And this?", max_tokens=90),
    ]
    with subject.engine(dtype="bfloat16", prefix_cache=False, use_cuda_graph=False) as engine:
        alone = [answer(engine.run(each)[0]) for each in requests]
    assert alone[1] != alone[3]
    tight = {"max_total_tokens": 288, "scheduler.conservativeness": 0}
    for settings in [
        {"prefill_chunk_size": 7, "schedule_overlap": True},
        tight,
        {"drafter": "ngram", "mtp_size": 4},
        {"drafter": "self", "mtp_size": 3, "prefill_chunk_size": 23},
    ]:
        if settings.get("drafter") == "self" and subject.family.startswith("qwen3_5"):
            continue
        with subject.engine(dtype="bfloat16", **settings) as engine:
            for _ in range(2):
                outputs = engine.run(*requests)
                assert list(map(answer, outputs)) == alone, settings
            if settings is tight:
                assert engine.load.preemptions
            else:
                assert outputs[0].cached_tokens
                assert engine.load.proposed_drafts or "drafter" not in settings


@pytest.mark.parametrize("subject", ["qwen3_vl"], indirect=True)
@pytest.mark.parametrize("layout", [{}, {"dp_size": 2}])
def test_an_image_is_read_in_parts_and_may_be_left_unread(subject, monkeypatch, layout):
    layers, encode = [], VisionEncoder.__call__

    def counted(*arguments):
        for stream in encode(*arguments):
            layers.append(engine.steps)
            yield stream

    asked, text = subject.ask(SECOND, "And this?"), request([5, 6], 40)
    with subject.engine() as engine:
        [expected] = engine.run(asked)
    monkeypatch.setattr(VisionEncoder, "__call__", counted)
    with subject.engine(prefill_chunk_size=4, **layout) as engine:
        scheduler = engine.engine.scheduler
        scheduler.add(replace(subject.ask(FIRST), id=99), 0)
        while not layers:
            engine.engine.step()
        scheduler.remove(99)
        assert len(layers) == 1
        assert answer(engine.run(text, asked)[1]) == answer(expected)
    assert len(layers) == len(set(layers)) == 1 + 3


def test_a_cached_image_is_not_computed_again(subject, monkeypatch):
    seen, pixels = [], runner._pixels
    monkeypatch.setattr(runner, "_pixels", lambda image: seen.append(image) or pixels(image))
    first, second = (subject.ask("Look:", FIRST, text) for text in ("What is it?", "How is it?"))
    with subject.engine(prefix_cache=False) as engine:
        [expected] = engine.run(second)
    seen.clear()
    with subject.engine() as engine:
        engine.run(first)
        [again] = engine.run(second)
        assert answer(again) == answer(expected)
        assert again.cached_tokens >= first.images[-1].end // 8 * 8
        assert seen == list(first.images)
        longer = subject.ask("Look:", FIRST, "What is it?", TALL)
        assert engine.run(longer)[0].cached_tokens >= first.images[-1].end
        assert seen == list(longer.images)
        other = subject.ask("Look:", SECOND, "What is it?")
        assert other.prompt == first.prompt
        assert engine.run(other)[0].cached_tokens <= other.images[0].start
        seen.clear()
        engine.run(replace(first, extra_keys=("another owner",)))
        engine.engine.scheduler.flush_cache(first.extra_keys[0])
        engine.run(first)
        assert seen == 2 * list(first.images)


def test_text_that_spells_an_image_token_stays_text(subject):
    spelled = "<image><|image_pad|><start_of_image><image_soft_token>"
    asked = subject.ask(spelled, FIRST)
    assert asked.prompt.count(256) == sum(image.length for image in asked.images)
    assert bytes(token for token in asked.prompt if token < 256).count(spelled.encode()) == 1
    with pytest.raises(RequestError, match="can't be cut short"):
        subject.ask(FIRST, truncate_prompt_tokens=10)


def test_the_plan_counts_the_tower(subject):
    def weights(**settings):
        config = config_for(str(subject.folder), dtype="float32", **settings)
        return estimate_memory(config, 1 << 33).ranks[0].weight_bytes

    tower = sum(
        4 * tensor.numel()
        for name, tensor in subject.model.state_dict().items()
        if name.startswith("model.")
        if not name.startswith(("model.text_model", "model.language_model"))
        and ".head." not in name
    )
    assert weights() - weights(max_images=0) == pytest.approx(tower, rel=0.01)


@pytest.mark.parametrize("subject", ["idefics3", "qwen3_vl"], indirect=True)
@pytest.mark.parametrize("changes_tower", [False, True])
def test_an_adapter_matches_peft_or_takes_no_images(subject, tmp_path, monkeypatch, changes_tower):
    adapted = get_peft_model(deepcopy(subject.model), LoraConfig(target_modules="all-linear"))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in adapted.named_parameters():
        if "lora_B" in name and (changes_tower or "text_model" in name or "language_model" in name):
            tensor.data.normal_(0.0, 0.1, generator=generator)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    monkeypatch.setattr(subject, "model", adapted.eval())
    own = {"adapter": open_adapter(str(tmp_path)).adapter, "logprobs": VOCABULARY}
    with subject.engine(max_loras=1) as engine:
        seeing, text = engine.run(*(replace(subject.ask(*p), **own) for p in (PARTS, ["Hi"])))
    assert len(text.tokens) == 12
    if changes_tower:
        assert seeing.finish == "error" and "takes no images" in seeing.error
    else:
        expected = subject.logprobs(subject.inputs(*PARTS), seeing.tokens[:-1])[-12:]
        assert (as_table(seeing.logprobs, VOCABULARY) - expected).abs().max() < 1e-4


def test_without_the_towers_tensors_it_serves_text(tmp_path):
    VisionModel(tmp_path, "idefics3")
    edit_tensors(tmp_path, lambda stored: {k: v for k, v in stored.items() if "connector" not in k})
    with LocalEngine(tmp_path) as engine:
        assert not engine.ready.images and "connector" in engine.ready.no_images
        assert len(engine.run(request([5, 6], 3))[0].tokens) == 3


@pytest.mark.parametrize("subject", ["qwen3_5"], indirect=True)
def test_mtp_drafts_that_shift_positions_change_no_bit(subject):
    """At this temperature the noise decides, so even a random layer's drafts are accepted."""
    requests = [subject.ask(*parts, temperature=50, seed=1) for parts in (PARTS, (SECOND, "?"))]
    edit_config(subject.folder, lambda config: config | {"mtp_num_hidden_layers": 1})
    with subject.engine(**{"debug.skip_model_load": True}) as engine:
        alone = [answer(engine.run(each)[0]) for each in requests]
    settings = {"drafter": "mtp", "mtp_size": 3, "schedule_overlap": True, "prefill_chunk_size": 16}
    with subject.engine(**settings, **{"debug.skip_model_load": True}) as engine:
        assert list(map(answer, engine.run(*requests))) == alone
        assert engine.load.accepted_drafts
    edit_config(subject.folder, lambda config: config | {"mtp_num_hidden_layers": 0})
