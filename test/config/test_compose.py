import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hydra import compose, initialize, version

from chitu.compat.translation import config_for
from chitu.config.compose import compose_config
from chitu.config.schema import ApiKey, settings
from chitu.config.sources import presets
from chitu.errors import ChituError


@pytest.mark.parametrize("name", sorted(presets().keys() - {"auto"}))
def test_every_preset_composes_by_its_name(name):
    model = compose_config([f"models={name}"]).models
    assert model == presets()[name]
    assert model.name == name
    assert f"/{name}" in model.location
    # YAML takes 1e-5, without a point, for text.
    assert not re.search(r"'\d+e-\d+'", str(model.architecture))
    assert model.architecture["vocab_size"] > 0


def test_the_default_preset():
    assert compose_config().models.name == "Qwen2-7B-Instruct"


def test_auto_is_named_after_its_checkpoint():
    model = compose_config(["models.ckpt_dir=org/model", "models=auto"]).models
    assert (model.name, model.location, model.architecture) == ("org/model", "org/model", {})


@pytest.mark.parametrize(
    "text",
    ["a=b", "~", "~/m", "a #1", "m (copy)", "模型/千问", "1e5", "007", "true", "a,b", "[x]", "a: b",
     "it's", "${HOME}", r"C:\${x}\m", "???"],
)  # fmt: skip
def test_text_is_taken_as_typed(text):
    assert compose_config([f"models.ckpt_dir={text}"]).models.ckpt_dir == text


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("scheduler.type=fcfs,prefill_first", "fcfs,prefill_first"),
        ("scheduler.type='fcfs,prefill_first'", "fcfs,prefill_first"),
        ("serve.host=::1", "::1"),
        ("infer.use_cuda_graph=False", False),
        ("infer.use_cuda_graph=auto", "auto"),
        ("infer.prefill_chunk_size=null", None),
        ("infer.prefill_chunk_size=64", 64),
        ("infer.bind_thread_to_cpu=none", "none"),
        ("infer.memory_utilization=1", 1.0),
        ("request.tolerance=1e-4", 1e-4),
        ("request.save_path=", None),
        ("+infer.page_size=3", 3),
        ("serve.api_keys=[{key:1e5,priority:-2}]", (ApiKey(key="1e5", priority=-2),)),
        ("serve.api_keys=[{key: !a:b=#}, {key: 'c,]'}]", (ApiKey(key="!a:b=#"), ApiKey(key="c,]"))),
        ('serve.api_keys=[{"key": "${k}", "priority": 3}]', (ApiKey(key="${k}", priority=3),)),
    ],
)
def test_values_get_the_type_of_their_setting(override, value):
    key = override.partition("=")[0].lstrip("+")
    found = settings(compose_config([override]))[key].value
    assert (found, type(found)) == (value, type(value))


def test_later_overrides_win_and_sections_merge():
    infer = compose_config(["infer.seed=1", "infer.max_reqs=2", "infer={max_reqs:3}"]).infer
    assert (infer.seed, infer.max_reqs) == (1, 3)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("infer.max_req=4", "no setting infer.max_req; did you mean infer.max_reqs?"),
        ("inferr.max_reqs=4", "did you mean infer.max_reqs?"),
        ("port=80", "did you mean serve.port"),
        ("model=Qwen3-8B", "did you mean models?"),
        ("zzz=1", "`--cfg job` lists the settings"),
        ("models=smollm2-135m", "Did you mean SmolLM2-135M-Instruct?"),
        ("models=/data/it's (1)", "there is no folder /data/it's (1)"),
        ("request=mine", "request must be default, not 'mine'"),
        ("Qwen3-8B", "not of the form key=value"),
        ("infer.max_reqs=0", "infer.max_reqs must be auto or an integer >= 1, not '0'"),
        ("infer.max_reqs=true", "must be auto or an integer"),
        ("infer.max_reqs=1.5", "must be auto or an integer"),
        ("serve.port=65536", "an integer >= 0 and <= 65535"),
        ("infer.watchdog_timeout=inf", "must be a number > 0"),
        ("infer.memory_utilization=nan", "a number > 0 and <= 1"),
        ("infer.cache_type=page", "must be paged or skew"),
        ("infer.num_threads=all", "must be auto or an integer >= 1"),
        ("infer.device_ids=[0,x]", "infer.device_ids[1] must be an integer"),
        ("infer.device_ids=[0,1", "a bracket is not closed"),
        ("infer.device_ids=[0,,1]", "a value is missing"),
        ("infer=3", "infer must be a mapping"),
        ("serve.api_keys=[{priority:2}]", "serve.api_keys[0].key is missing"),
    ],
)
def test_a_mistake_gets_one_line_that_says_what_would_work(override, message):
    with pytest.raises(ChituError, match=re.escape(message)) as error:
        compose_config([override])
    assert "\n" not in str(error.value)


def test_api_keys_stay_out_of_messages(caplog):
    with pytest.raises(ChituError) as error:
        compose_config(["serve.api_keys=[hush]"])
    config = compose_config(["serve.api_keys=[{key:hush}]"])
    assert "hush" not in f"{error.value} {config} {caplog.text}"


@pytest.mark.parametrize(
    "overrides", [{"infer.max_reqs": 4}, {"infer": {"max_reqs": 4}}, {"max_reqs": 4}]
)
def test_keywords_in_each_form(overrides):
    expected = compose_config(["models=Qwen3-8B", "infer.max_reqs=4", "dtype=float32"])
    assert config_for("Qwen3-8B", dtype="float32", **overrides) == expected


def test_a_model_may_be_a_folder_or_a_hub_id(tmp_path):
    model = config_for(tmp_path, tokenizer_path=tmp_path / "t").models
    assert (model.location, model.tokenizer_path) == (str(tmp_path), str(tmp_path / "t"))
    assert config_for("org/model").models.location == "org/model"


@pytest.mark.parametrize(
    ("model", "overrides", "message"),
    [
        ("Qwen3-8b", {}, "Did you mean Qwen3-8B?"),
        ("/no/such/folder", {}, "there is no folder /no/such/folder"),
        ("~models/tiny", {}, "Your own is ~/, with the slash"),
        ("Qwen3-8B", {"enabled": True}, "write dp_config.enabled or dp_config.router"),
        ("Qwen3-8B", {"max_req": 1}, "did you mean infer.max_reqs?"),
        ("Qwen3-8B", {"max_reqs": True}, "must be auto or an integer"),
    ],
)
def test_mistaken_keywords(model, overrides, message):
    with pytest.raises(ChituError, match=re.escape(message)):
        config_for(model, **overrides)


def test_a_host_program_may_use_hydra_too(composed_configs):
    composed_configs.clear()
    with initialize(version_base="1.2"):
        assert config_for("Qwen3-8B").models.name == "Qwen3-8B"
        assert compose(overrides=["+own=1"]) == {"own": 1}
        assert str(version.getbase()) == "1.2"


def test_threads_may_compose_at_once(composed_configs):
    composed_configs.clear()
    names = ["Qwen3-8B", "Qwen3-0.6B", "Llama-3.1-8B"]
    with ThreadPoolExecutor(3) as pool:
        assert [config.models.name for config in pool.map(config_for, names)] == names
