"""Other engines' flags and arguments, and the ways to name a model."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from chitu.cli import serve
from chitu.cli.cluster import cluster
from chitu.cluster.serverless import read_environment
from chitu.compat.command_line import parse_arguments, parse_command_line
from chitu.compat.flags import ALIASES, BY_NAME, FLAGS, settings_of
from chitu.compat.translation import config_for
from chitu.config.compose import compose_config
from chitu.config.schema import Config, settings
from chitu.errors import ChituError


def parse(line):
    return parse_command_line(shlex.split(line), "chitu serve", "")


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ("Qwen3-8B", "models=Qwen3-8B"),
        (
            "org/name --port 8000 --max-model-len 4096",
            "models=auto models.ckpt_dir=org/name serve.port=8000 infer.max_seq_len=4096",
        ),
        ("--model=org/name --max_model_len=32k", "models=org/name infer.max_seq_len=32000"),
        (
            "--max-model-len 32K --seed 3 infer.max_reqs=2 --block-size 32 --host ::1",
            "infer={max_seq_len:32768,seed:3,max_reqs:2,page_size:32} serve.host=::1",
        ),
        ("infer.max_seq_len=9 --max-model-len -1 --dtype auto", ""),
        (
            "serve.host=0.0.0.0 --host 127.0.0.2 --port 1 serve.port=2",
            "serve={host:127.0.0.2,port:2}",
        ),
        (
            "Qwen3-8B --api-key 1e5 a,b c== infer.seed=1 --served-model-name x y",
            "models=Qwen3-8B infer.seed=1 serve.served_model_name=x serve.validate_api_key=true "
            """'serve.api_keys=[{key:1e5},{key:"a,b"},{key:c==}]'""",
        ),
        (
            "-tp 2 -pp=2 -dp 2 -ep --max-num-seqs 8 --max-num-batched-tokens 1K",
            "infer={tp_size:2,pp_size:2,dp_size:2,ep_size:4,max_reqs:16,prefill_chunk_size:2048}",
        ),
        ("--enable-expert-parallel infer.tp_size=2", "infer={tp_size:2,ep_size:2}"),
        ("--tp 8 --dp-size 4 --enable-dp-attention", "infer={tp_size:2,dp_size:4}"),
        (
            "--gpu-memory-utilization .5 --dtype half -q fp8 --kv-cache-dtype fp8",
            "infer={memory_utilization:0.5,kv_cache_dtype:fp8_e4m3} dtype=float16 quant=fp8",
        ),
        (
            "--enforce-eager --no-enable-prefix-caching --trust-remote-code True Qwen3-8B",
            "infer={use_cuda_graph:false,prefix_cache:false} models=Qwen3-8B "
            "models.trust_remote_code=true",
        ),
        ("--enforce-eager --no-enforce-eager --enable-chunked-prefill --disable-log-requests", ""),
        ("--tool-call-parser llama3_json", "models.tool_call_parser=llama3_json"),
        (
            "--tool-call-parser openai --reasoning-parser openai_gptoss",
            "models.tool_call_parser=openai models.reasoning_parser=openai_gptoss",
        ),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 9", "infer.prefill_chunk_size=null"),
        (
            "--enable-auto-tool-choice --tool-call-parser deepseek_v31 "
            "--reasoning-parser deepseek_r1 --tokenizer a/b",
            "models.tool_call_parser=deepseekv31 models.reasoning_parser=deepseek-r1 "
            "models.tokenizer_path=a/b",
        ),
        (
            """--allowed-origins '["*", "http://[::1]:80"]' --uvicorn-log-level info""",
            """'serve.cors_origins=[*,"http://[::1]:80"]' serve.log_level_http=info""",
        ),
        (
            """--speculative-config '{"method": "ngram", "num_speculative_tokens": 4}'""",
            "infer={drafter:ngram,mtp_size:5}",
        ),
        ("--speculative-algorithm NEXTN", "infer.drafter=mtp"),
        (
            "--speculative-algorithm STANDALONE --speculative-draft-model-path Qwen3-0.6B",
            "infer.draft_model=Qwen3-0.6B",
        ),
        ("""-sc '{"model": "Qwen3-0.6B"}'""", "infer.draft_model=Qwen3-0.6B"),
    ],
)
def test_flags_give_what_settings_give(line, same):
    assert parse(line) == compose_config(shlex.split(same))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a/b c/d", "one model at a time"),
        ("a/b --model c/d", "one model at a time"),
        ("a/b models=Qwen3-8B", "one model at a time"),
        ("Qwen3-8b", "Did you mean Qwen3-8B?"),
        ("./no/lr=0.1", "there is no folder ./no/lr=0.1"),
        ("''", "the model's name is empty"),
        ("--api-key hush Qwen3-8B", "put the model before it"),
        ("--api-key ''", "a key can't be empty"),
        ("--hf-token hush", "set the variable HF_TOKEN"),
        ("--port", "--port needs a value"),
        ("--port -tp 2", "--port needs a value"),
        ("--port http", "serve.port is --port"),
        ("--max-model-len 4x", "--max-model-len can't be 4x"),
        ("--max-model-length 9", "did you mean --max-model-len?"),
        ("--config-dri x", "did you mean --config-dir?"),
        ("--max-reqs 9", "did you mean infer.max_reqs=VALUE?"),
        ("--no-port", "is not a flag that chitu knows"),
        ("--lora-modules sql", "it takes NAME=PATH"),
        ("--fake-routing", "is not a flag that chitu knows"),
        ("--max-concurrency 3", "can't be used here"),
        ("--tp 4 --dp 3 --enable-dp-attention", "as a multiple of"),
        ("DeepSeek-R1 -q awq", "-q is awq, and the checkpoint is fp8"),
        ("DeepSeek-R1 -q modelopt", "-q is modelopt, and the checkpoint is fp8"),
        ("-q hqq", "modelopt_fp4, none; not hqq"),
        ("""-sc '{"method": "eagle"}'""", 'must be "ngram", "mtp"'),
        ("--speculative-config.method ngram", "one object in JSON"),
        ("infer.tensor_parallel_size=2", "did you mean infer.tp_size?"),
        ("infer.tensor_paralel_size=2", "did you mean infer.tp_size?"),
        ("max_num_seqs=2", "did you mean infer.max_reqs?"),
        ("infer.swap_space=2", "did you mean the flag --swap-space?"),
    ],
)
def test_a_mistake_says_what_would_work(line, message):
    with pytest.raises(ChituError, match=re.escape(message)) as error:
        parse(line)
    assert "hush" not in str(error.value)


@pytest.mark.parametrize("name", ["modelopt", "modelopt_fp4"])
def test_vllms_names_for_modelopt_suit_its_checkpoints(name, tmp_path):
    stored = '{"quant_method": "modelopt", "quant_algo": "NVFP4"}'
    (tmp_path / "config.json").write_text(
        f'{{"model_type": "llama", "quantization_config": {stored}}}'
    )
    assert parse(f"{tmp_path} -q {name}") == parse(str(tmp_path))


def test_what_is_not_taken_as_it_stands_is_logged_once(caplog):
    cluster(["--prefill=1", "--decode=1", "--cfg=job", "--swap-space", "4", "--port", "1"])
    [line] = caplog.messages
    assert line.startswith("--swap-space 4 is translated")


def test_every_row_sets_a_setting_or_says_why_not():
    assert len(BY_NAME) == len(FLAGS) + sum(map(len, ALIASES.values()))
    keys = {*settings(Config()), "models"}
    for name, flag in FLAGS.items():
        cases = flag.choices | {"other": flag.effect}
        assert set(settings_of(*cases.values())) <= keys, name
        assert all(e.sets or e.note for v, e in cases.items() if e and v != "false"), name


@pytest.mark.parametrize("form", ["{}", "--model {}", "models={}"])
@pytest.mark.parametrize("folder", ["lr=0.1", "runs/infer.seed=1"])
def test_a_folder_may_have_an_equals_sign(form, folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert parse(form.format(folder)).models.location == folder


def test_a_workers_flags_win_over_its_variables():
    given = parse_arguments(["Qwen3-8B", "--port", "1", "-dp", "2"], "chitu worker", "")
    deployment = read_environment({"MODEL_NAME": "a/b", "PORT": "2"}, given)
    config = deployment.config
    assert (config.models.location, config.serve.port) == ("Qwen/Qwen3-8B", 1)
    assert (deployment.replicas, config.infer.dp_size) == (2, 1)


@pytest.mark.parametrize(
    ("line", "file", "serves"),
    [
        ("", "", False),
        ("--port 1 infer.seed=1", "", False),
        ("", "serve: {port: 1}", False),
        ("", "defaults: [{models: Qwen2-7B-Instruct}]", True),
        ("", "models: {ckpt_dir: a/b}", True),
        ("Qwen2-7B-Instruct", "", True),
        ("models=Qwen2-7B-Instruct", "", True),
        ("models.ckpt_dir=a/b", "", True),
    ],
)
def test_serve_needs_a_model(line, file, serves, tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text(file)
    argv, served = line.split() + (["-cd", str(tmp_path), "-cn", "mine"] if file else []), []
    monkeypatch.setattr(serve, "serve_config", lambda config, _: served.append(config))
    if not serves:
        with pytest.raises(ChituError, match="name a model"):
            serve.serve(argv)
    serve.serve(argv, needs_model=serves)
    assert len(served) == 1


@pytest.mark.parametrize("words", [["--version"], ["serve", "--bogus", "--version"]])
def test_the_version(words):
    printed = subprocess.check_output([sys.executable, "-m", "chitu", *words], text=True)
    assert re.fullmatch(r"chitu \d\S+\n", printed)


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (
            {"max_model_len": np.int64(99), "gpu_memory_utilization": np.float32(0.5), "seed": 0},
            "--max-model-len 99 --gpu-memory-utilization 0.5 --seed 0",
        ),
        (
            {"tensor_parallel_size": 2.0, "enforce_eager": np.True_, "max_reqs": np.int8(3)},
            "-tp 2 --enforce-eager infer.max_reqs=3",
        ),
        ({"dtype": "auto", "quantization": None, "tokenizer": None, "enable_lora": False}, ""),
        ({"dtype": "torch.half", "quantization": "fp8"}, "dtype=float16 quant=fp8"),
        (
            {"enable_prefix_caching": False, "served_model_name": ["a"], "load_format": "bin"},
            "infer.prefix_cache=false serve.served_model_name=a models.load_format=bin",
        ),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": np.int64(2)}},
            "infer={drafter:ngram,mtp_size:3}",
        ),
    ],
)
def test_the_llm_classes_arguments_are_the_same_table(arguments, line):
    assert config_for("Qwen3-8B", **arguments) == parse(f"Qwen3-8B {line}")
