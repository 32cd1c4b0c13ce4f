import subprocess
import sys
from dataclasses import replace

import msgspec

from chitu.config.compose import compose_config
from chitu.config.schema import Config, ModelConfig, settings
from chitu.config.sources import BUILT_IN, presets, read_yaml


def dotted(tree, prefix=""):
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def test_the_yaml_files_and_the_schema_agree_on_defaults():
    assert replace(compose_config(), models=ModelConfig()) == Config()
    assert presets()["auto"] == ModelConfig()


def test_the_yaml_files_list_every_key():
    tree = read_yaml(BUILT_IN)
    del tree["defaults"]
    for group, name in [("models", "auto"), ("benchmark", "default"), ("request", "default")]:
        tree[group] = read_yaml(BUILT_IN.parent / group / f"{name}.yaml")
    assert set(dotted(tree)) == set(settings(Config()))


def test_a_config_survives_the_trip_to_an_engine():
    config = compose_config(
        ["models=Llama-3.1-8B", "serve.api_keys=[{key:k}]", "infer.prefill_chunk_size=null"]
    )
    assert msgspec.json.decode(msgspec.json.encode(config), type=Config) == config


def test_dtype_overrides_the_16_bit_variant():
    assert Config().precision == "bfloat16"
    assert Config(float_16bit_variant="float16").precision == "float16"
    assert Config(float_16bit_variant="float16", dtype="float32").precision == "float32"


def test_what_an_engine_or_help_imports_is_light():
    code = "import sys, chitu.compat.command_line, chitu.checkpoint.hf; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"hydra", "omegaconf", "torch", "huggingface_hub"} & set(modules)
