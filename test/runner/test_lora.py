"""LoRA adapters against PEFT, many in one batch, and with the same bits under any load."""

import json
import random
import shutil
from copy import deepcopy

import pytest
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model

from chitu.checkpoint.adapter import open_adapter
from chitu.errors import ChituError
from chitu.protocol.messages import Sampling
from support.checkpoints import random_model, save_checkpoint
from support.engine import LocalEngine, as_table, oracle_logprobs, request
from support.lora import save_adapter
from support.tools import slow

PROMPT = random.Random(0).choices(range(2, 256), k=50)


def asking(folder, prompt=PROMPT, tokens=6, **fields):
    asked = request(prompt, tokens, Sampling(seed=1), **{"logprobs": 5} | fields)
    if not folder:
        return asked
    adapter = open_adapter(str(folder)).adapter
    return replace(asked, adapter=adapter, extra_keys=(*asked.extra_keys, adapter.digest))


def error_against(model, folder, adapter, **settings):
    settings = {"dtype": "float32", "max_loras": 2, "prefill_chunk_size": 19} | settings
    prompt, tokens = (PROMPT[:5], 2) if settings.get("attn_type") == "triton" else (PROMPT, 6)
    with LocalEngine(folder, **settings) as engine:
        [output] = engine.run(asking(adapter, prompt, tokens, logprobs=256, prompt_logprobs=256))
    ours = as_table(output.prompt_logprobs + output.logprobs, 256)
    return (ours - oracle_logprobs(model, prompt + output.tokens[:-1])).abs().max()


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("llama", {}, {}),
        (
            "llama",
            {"use_rslora": True, "target_modules": ["q_proj", "up_proj"]},
            {"attn_type": "ref"},
        ),
        ("qwen2", {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"0.mlp.down_proj": 40}}, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("phi3", {}, {"tp_size": 2}),
                ("gpt2", {"fan_in_fan_out": True}, {}),
                ("qwen3", {}, {"tp_size": 2, "pp_size": 2}),
                ("gemma4_text", {}, {"dp_size": 2}),
                ("qwen3_5_text", {}, {"tp_size": 2}),
                ("mixtral", {"target_modules": ["k_proj", "o_proj"]}, {}),
                (
                    "llama",
                    {},
                    {
                        "attn_type": "triton",
                        "cuda_graph_bs": [2],
                        "cuda_graph_tokens": [],
                        "full_warmup": False,
                    },
                ),
            ]
        ),
    ],
    ids=str,
)
def test_it_matches_peft(tmp_path, family, lora, settings):
    folder = save_checkpoint(tmp_path / "model", family)
    if family == "gemma4_text":
        lora = {"target_modules": r".*layers\.\d+\..*(_proj|per_layer_\w+(gate|projection))"}
    model = save_adapter(tmp_path / "adapter", family, **lora)
    assert error_against(model, folder, tmp_path / "adapter", **settings) < 1e-4
    assert (
        oracle_logprobs(model, PROMPT) - oracle_logprobs(random_model(family), PROMPT)
    ).abs().max() > 0.5


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, and three adapters of different ranks."""
    root = tmp_path_factory.mktemp("lora")
    for rank in (4, 8, 16):
        save_adapter(root / str(rank), "llama", r=rank)
    return save_checkpoint(root / "model", "llama"), [root / str(rank) for rank in (4, 8, 16)]


def bits(outputs):
    return [(output.tokens, output.logprobs, output.finish) for output in outputs]


@pytest.mark.parametrize(
    "settings",
    [
        {"max_loras": 3},
        {"max_loras": 1, "max_lora_rank": 40, "use_cuda_graph": False},
        {"max_loras": 2, "max_total_tokens": 192, "conservativeness": 0, "schedule_overlap": True},
        {"max_loras": 3, "drafter": "self", "mtp_size": 3, "prefill_chunk_size": 13},
    ],
    ids=str,
)
@pytest.mark.parametrize("quant", [None, *slow("int8")])
def test_a_mixed_batch_has_the_bits_of_each_alone(saved, settings, quant):
    folder, adapters = saved
    asked = [asking(each, PROMPT[:n], 40) for n in (50, 33) for each in (None, *adapters)]
    plain = LocalEngine(folder, quant=quant, prefix_cache=False)
    alone = LocalEngine(folder, quant=quant, prefix_cache=False, max_loras=1)
    expected = bits((alone if each.adapter else plain).run(each)[0] for each in asked)
    assert len({str(each) for each in expected}) == len(asked)
    engine = LocalEngine(folder, quant=quant, **settings)
    assert bits(engine.run(*asked)) == expected
    assert (engine.load.preemptions > 0) == ("max_total_tokens" in settings)
    engine.run(asked[1])
    [warm] = engine.run(asked[1])
    assert warm.cached_tokens == 48 and bits([warm]) == expected[1:2]


def test_an_adapter_that_does_not_suit_fails_alone_and_leaves_no_pages(saved, tmp_path):
    folder, adapters = saved
    save_adapter(tmp_path / "wide", "llama", r=32)
    save_adapter(tmp_path / "other", "qwen3")
    save_adapter(tmp_path / "head", "llama", target_modules=["lm_head"])
    moved = shutil.copytree(adapters[0], tmp_path / "moved")
    asked = [asking(tmp_path / name) for name in ("wide", "other", "head", "moved")]
    moved.rename(tmp_path / "away")
    engine = LocalEngine(folder, max_loras=2, prefill_chunk_size=20)
    *refused, good = engine.run(*asked, asking(adapters[1]))
    reasons = ["infer.max_lora_rank is 16", "this model's is", "adapts lm_head", "moved"]
    for output, reason in zip(refused, reasons, strict=True):
        assert output.finish == "error" and reason in output.error
    assert bits([good]) == bits(LocalEngine(folder, max_loras=1).run(asking(adapters[1])))

    (tmp_path / "away").rename(moved)
    [back] = engine.run(asked[3])
    assert (back.finish, back.cached_tokens) == ("length", 0)


@pytest.mark.parametrize(
    ("lora", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, lora, named):
    config = LoraConfig(**{"target_modules": ["q_proj"]} | lora)
    model = get_peft_model(deepcopy(random_model("llama", attention_bias=True)), config)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(ChituError, match=named):
        open_adapter(str(tmp_path))


def test_the_digest_follows_the_settings_too(saved, tmp_path):
    copy = shutil.copytree(saved[1][0], tmp_path / "copy")
    before = open_adapter(str(copy)).adapter.digest
    assert before == open_adapter(str(saved[1][0])).adapter.digest
    file = copy / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"lora_alpha": 1}))
    assert open_adapter(str(copy)).adapter.digest != before


def test_a_refused_adapter_ends_a_prompt_that_is_longer_than_a_window(tmp_path):
    folder = save_checkpoint(tmp_path / "model", "mistral", max_position_embeddings=4096)
    save_adapter(tmp_path / "wide", "mistral", r=32)
    local = LocalEngine(folder, max_loras=1, prefill_chunk_size=64, max_reqs=2)
    local.engine.scheduler.add(asking(tmp_path / "wide", PROMPT * 80), 0.0)
    outputs = [output for _ in range(100) for output in local.engine.step()]
    assert [output.refused for output in outputs] == [True]
    assert local.engine.scheduler.idle and local.load.prefilled_tokens <= 2 * 64
