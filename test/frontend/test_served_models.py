"""Several models and adapters: their settings, their memory, and the LLM class."""

import json
import shlex

import pytest

from chitu import LLM, LoRARequest, SamplingParams
from chitu.compat.command_line import compose_models, parse_arguments
from chitu.compat.translation import config_for
from chitu.errors import ChituError
from chitu.frontend.models import divide_memory
from chitu.protocol.messages import MemoryNeeds

GIB = 2**30


def compose(line):
    return compose_models(parse_arguments(shlex.split(line), "chitu serve", "", several=True))


def test_each_listed_model_has_its_own_settings(tmp_path):
    (tmp_path / "two.yaml").write_text("""
        infer: {max_reqs: 3}
        serve:
          models:
            - {model: Qwen3-8B, name: 1.10, settings: [infer.max_reqs=5]}
            - {model: a/b, settings: ["serve.lora_modules={sql-v1.2:7}"]}
    """)
    first, second = compose(
        f"-cd {tmp_path} -cn two --port 9 --lora-modules x=./x y=./y dtype=float32"
    )
    assert (first.serve.served_model_name, first.infer.max_reqs) == ("1.10", 5)
    assert (second.models.name, second.infer.max_reqs, second.serve.port) == ("a/b", 3, 9)
    assert first.serve.lora_modules == {"x": "./x", "y": "./y"} and first.dtype == "float32"
    assert second.serve.lora_modules == {"sql-v1.2": "7"}


def test_a_list_keeps_its_colons():
    [config] = compose("a/b serve.allowed_hosts=[a,llm.example.com:80,b:1]")
    assert config.serve.allowed_hosts == ("a", "llm.example.com:80", "b:1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a/b c/d --served-model-name x", "are named x"),
        ("a/b serve.models=[{model:c/d}]", "in one way"),
        ("a/b c/d models.ckpt_dir=e/f", "in one way"),
        ("a/b c/d --tokenizer e/f", "belongs to one model"),
        ("a/b c/d models.tokenizer_path=e/f", "belongs to one model"),
        ("serve.models=[{model:a/b},{model:c/d,settings:[serve.port=1]}]", "the whole server's"),
        ("a/b c/d dp_config.enabled=true", "a cluster serves one model"),
        ("a/b --lora-modules x=y dp_config.router.is_router=true", "serve.lora_modules can't"),
        ("a/b --lora-modules x=y x=z", "one name twice"),
        ("a/b --lora-modules x", "NAME=PATH"),
    ],
)
def test_what_cannot_be_served_together(line, message):
    with pytest.raises(ChituError, match=message):
        compose(line)


def test_a_large_cache_leaves_the_others_what_they_need():
    def needs(least, most, devices=("the CPU",)):
        return MemoryNeeds(
            devices=list(devices), available=20 * GIB, least=least * GIB, most=most * GIB
        )

    models = {"large": needs(4, 100), "small": needs(1, 2), "split": needs(1, 100, ["the CPU"] * 2)}
    models["apart"] = needs(3, 100, ["GPU 1"])
    expected = {"large": 8 * GIB, "small": 2 * GIB, "split": 5 * GIB, "apart": 20 * GIB}
    assert divide_memory(models, 1) == expected
    with pytest.raises(ChituError, match=r"4.00 GiB for large, 1.00 GiB for small.*only 5.00 GiB"):
        divide_memory(models, 0.25)


def test_vllms_arguments_for_adapters():
    assert config_for("a/b", enable_lora=True).infer.max_loras == 4
    config = config_for("a/b", enable_lora=True, lora_modules={"x": "./x"}, max_lora_rank=8)
    assert config.serve.lora_modules == {"x": "./x"}
    assert (config.infer.max_loras, config.infer.max_lora_rank) == ("auto", 8)


@pytest.mark.slow
def test_an_adapters_folder_is_a_model(tmp_path):
    import torch

    from support.checkpoints import random_model, save_byte_tokenizer, save_checkpoint
    from support.lora import save_adapter

    (base := tmp_path / "base").mkdir()
    save_checkpoint(base, "llama")
    references = [save_adapter(tmp_path / name, "llama", seed) for seed, name in enumerate("ab")]
    file = tmp_path / "a/adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(base)})
    )
    save_byte_tokenizer(tmp_path / "a")
    prompt, choices = [5, 6, 7], [None, LoRARequest("b", 1, str(tmp_path / "b")), str(base)]
    with LLM(tmp_path / "a", dtype="float32") as llm:
        params = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
        results = llm.generate([prompt] * 3, params, lora_request=choices)
        with pytest.raises(ValueError, match="There is no 'c'"):
            llm.generate(prompt, lora_request="c")
        with pytest.raises(ValueError, match=r"it is for LLM\.generate"):
            llm.embed("a")
    for result, model in zip(results, [*references, random_model("llama")], strict=True):
        with torch.no_grad():
            best = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
        assert result.outputs[0].cumulative_logprob == pytest.approx(best, abs=1e-4)
