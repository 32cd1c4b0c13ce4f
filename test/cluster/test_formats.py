"""Every name in the three operator formats is accounted for, and takes effect."""

import re
import runpy
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from chitu.cluster.serverless import read_environment
from chitu.compat.command_line import parse_arguments
from chitu.compat.flags import FLAGS, Effect
from chitu.compat.translation import Translation
from chitu.config.compose import compose_config
from chitu.config.schema import Config, settings
from chitu.errors import ChituError
from support.checkpoints import edit_config, save_checkpoint

ROOT = Path(__file__).parents[2]
GENERATOR = runpy.run_path(str(ROOT / "script/formats_page.py"))
KEYS = """
serve.host serve.port serve.api_keys serve.validate_api_key infer.max_reqs infer.max_seq_len
infer.cache_type infer.tp_size infer.pp_size infer.dp_size infer.ep_size infer.seed infer.attn_type
infer.op_impl infer.mla_absorb infer.raise_lower_bit_float_to infer.fuse_shared_experts
infer.device_ids infer.pp_layer_partition infer.use_cuda_graph infer.memory_utilization
infer.num_blocks infer.prefill_chunk_size infer.mtp_size infer.schedule_overlap infer.full_warmup
infer.bind_process_to_cpu infer.bind_thread_to_cpu infer.npu_fusion_fp4
infer.moe.prefill_memory_tolerance infer.moe.prefill_token_dispatcher
infer.moe.decode_token_dispatcher infer.do_load infer.soft_fp8 scheduler.type
scheduler.pp_config.pp_micro_batch_size_prefill scheduler.pp_config.pp_micro_batch_size_decode
scheduler.pp_config.prefill_num_tasks_divided_by_pp scheduler.pp_config.prefill_num_tasks
scheduler.pp_config.enforce_decode_num_tasks_max scheduler.pp_config.decode_num_tasks
dp_config.enabled dp_config.scheduler_base_host dp_config.scheduler_base_port dp_config.dp_size
dp_config.dp_id dp_config.tp_size dp_config.pp_size dp_config.router.is_router
dp_config.router.host dp_config.router.port dp_config.router.stats_port dp_config.router.token_port
dp_config.router.load_balancer_algorithm dp_config.router.dp_addresses
dp_config.router.pd_disaggregation.enabled dp_config.router.pd_disaggregation.log_verbose
dp_config.router.prefill_schedulers dp_config.router.decode_schedulers
metrics.prometheus_listening_port metrics.prometheus_config_file metrics.prometheus_data_dir
metrics.prometheus_scrape_interval metrics.log_interval debug.skip_model_load
debug.force_moe_balance float_16bit_variant use_float32_rotary keep_dtype_in_checkpoint
skip_preprocess quant dtype
""".split()  # noqa: SIM905

# Each flag or field of a recipe, with a value; and a setting that it must then give.
IN_RECIPES = {
    "--decode-log-interval 70": "metrics.log_steps=70",
    "--log-level warning": "serve.log_level=warning",
    "--log-level-http error": "serve.log_level_http=error",
    "--watchdog-timeout 90": "infer.watchdog_timeout=90.0",
    "--load-balance-method round_robin": "scheduler.dp_balance=round_robin",
    "--kv-cache-dtype fp8_e4m3": "infer.kv_cache_dtype=fp8_e4m3",
    "--attention-backend aiter": "translated",
    "--attention-backend dsv4": "translated",
    "--disaggregation-transfer-backend mori": "translated",
    "--speculative-algorithm NEXTN": "infer.drafter=mtp",
    "--speculative-eagle-topk 1": "always so",
    "--speculative-draft-model-path a/b": "infer.mtp_path=a/b",
    "--speculative-attention-mode decode": "always so",
    "--enable-dp-attention": "infer.dp_size=2",
    "--moe-dense-tp-size 1": "infer.replicate_dense_mlp=True",
    "--enable-dp-lm-head": "infer.dp_local_head=True",
    "--moe-a2a-backend mori": "infer.moe.decode_token_dispatcher=deepep-ll",
    "--deepep-mode normal": "infer.moe.prefill_token_dispatcher=deepep-nl",
    "--tool-call-parser glm47": "models.tool_call_parser=glm47",
    "--reasoning-parser glm45": "models.reasoning_parser=glm45",
    "--model-loader-extra-config '{\"enable_multithread_load\": false}'": "infer.load_threads=1",
    "--stream-interval 9": "serve.stream_interval=9",
    "--tokenizer-worker-num 9": "serve.tokenizer_workers=9",
    "--page-size 256": "infer.page_size=256",
    "--swa-full-tokens-ratio 0.1": "infer.window_cache_ratio=0.1",
    "--disable-shared-experts-fusion": "infer.fuse_shared_experts=False",
    "--enable-prefill-delayer": "scheduler.prefill_delay=8",
    "--enable-two-batch-overlap": "infer.moe.two_batch_overlap=True",
    "mem_fraction_static 0.8": "infer.static_memory_fraction=0.8",
    "disable_radix_cache true": "infer.prefix_cache=False",
    "disagg_decode_enable_radix_cache false": "infer.prefix_cache=False",
    "disable_cuda_graph true": "infer.use_cuda_graph=False",
    "enable_two_batch_overlap true": "infer.moe.two_batch_overlap=True",
    "max_running_requests 9": "infer.max_reqs=9",
    "chunked_prefill_size 99": "infer.prefill_chunk_size=99",
    "context_length 99": "infer.max_seq_len=99",
    "max_total_tokens 99": "infer.max_total_tokens=99",
    "cuda_graph_bs 1 3": "infer.cuda_graph_bs=(1, 3)",
    "cuda_graph_bs_range 1-9": "infer.cuda_graph_bs=1-9",
    "prefill_round_robin_balance true": "scheduler.dp_balance=round_robin",
}
VARIABLES = {
    "HOST=::1": "serve.host=::1",
    "PORT=81": "serve.port=81",
    "TOKENIZER_PATH=~/a=b #1": "models.tokenizer_path=~/a=b #1",
    "ADDITIONAL_PORTS=7,8": "go unused",
    "TOKENIZER_MODE=slow": "models.tokenizer_mode=slow",
    "LOAD_FORMAT=pt": "models.load_format=bin",
    "DTYPE=half": "dtype=float16",
    "CONTEXT_LENGTH=99": "infer.max_seq_len=99",
    "QUANTIZATION=awq": "quant=int4",
    "SERVED_MODEL_NAME=${模型}": "serve.served_model_name=${模型}",
    "CHAT_TEMPLATE=chatml": "models.chat_template=chatml",
    "MEM_FRACTION_STATIC=0.5": "infer.static_memory_fraction=0.5",
    "MAX_RUNNING_REQUESTS=9": "infer.max_reqs=9",
    "MAX_NUM_REQS=40": "serve.max_queue=8",
    "MAX_TOTAL_TOKENS=99": "infer.max_total_tokens=99",
    "CHUNKED_PREFILL_SIZE=-1": "infer.prefill_chunk_size=None",
    "MAX_PREFILL_TOKENS=99": "infer.prefill_chunk_size=99",
    "SCHEDULE_POLICY=lpm": "scheduler.type=request_preset,lpm",
    "SCHEDULE_CONSERVATIVENESS=2": "scheduler.conservativeness=0.6",
    "TENSOR_PARALLEL_SIZE=2": "infer.tp_size=2",
    "STREAM_INTERVAL=9": "serve.stream_interval=9",
    "RANDOM_SEED=9": "infer.seed=9",
    "LOG_LEVEL=DEBUG": "serve.log_level=debug",
    "LOG_LEVEL_HTTP=warn": "serve.log_level_http=warning",
    "API_KEY=1e5": "serve.validate_api_key=True",
    "FILE_STORAGE_PTH=/a b": "serve.storage_dir=/a b",
    "DATA_PARALLEL_SIZE=2": "dp_config.enabled=True",
    "LOAD_BALANCE_METHOD=round_robin;DATA_PARALLEL_SIZE=2": (
        "dp_config.router.load_balancer_algorithm=round_robin"
    ),
    "NCCL_INIT_ADDR=a:5;NNODES=2;TENSOR_PARALLEL_SIZE=2": "infer.rendezvous=a:5",
    "NNODES=2;NCCL_INIT_ADDR=a:5;TENSOR_PARALLEL_SIZE=2": "infer.num_nodes=2",
    "NODE_RANK=1;NNODES=2;NCCL_INIT_ADDR=a:5;TENSOR_PARALLEL_SIZE=2": "infer.node_rank=1",
    "SKIP_TOKENIZER_INIT=TRUE": "models.tokenizer_mode=none",
    "TRUST_REMOTE_CODE=1": "models.trust_remote_code=True",
    "LOG_REQUESTS=Yes": "serve.log_requests=True",
    "SHOW_TIME_COST=1": "metrics.log_phases=True",
    "DISABLE_FLASHINFER=1": "infer.flashinfer_attention=False",
    "DISABLE_FLASHINFER_SAMPLING=1": "infer.flashinfer_sampling=False",
    "DISABLE_RADIX_CACHE=1": "infer.prefix_cache=False",
    "DISABLE_REGEX_JUMP_FORWARD=1": "infer.jump_forward=False",
    "DISABLE_CUDA_GRAPH=1": "infer.use_cuda_graph=False",
    "DISABLE_DISK_CACHE=1": "infer.compile_cache=False",
    "ENABLE_TORCH_COMPILE=1": "infer.torch_compile=True",
    "ENABLE_P2P_CHECK=1": "infer.p2p_check=True",
    "ENABLE_MLA=1": "infer.mla_absorb=absorb-without-precomp",
    "ATTENTION_REDUCE_IN_FP32=1": "always so",
    "EFFICIENT_WEIGHT_LOAD=1": "always so",
}


def deploy(model="Qwen3-8B", **environment):
    given = parse_arguments([], "chitu worker", "")
    return read_environment({"MODEL_NAME": str(model)} | environment, given)


def check(config, notes, outcome):
    key, equals, value = outcome.partition("=")
    assert str(settings(config)[key].value) == value if equals else outcome in " ".join(notes)


def verdict_on(key):
    """Of a key of serve_config.yaml. None if there is no such key."""
    special_keys = GENERATOR["KEYS"]
    special = (effect for pattern, effect in special_keys.items() if fnmatchcase(key, pattern))
    return next(special, Effect("honoured") if key in settings(Config()) else None)


def test_every_key_of_a_serve_config():
    assert [key for key in KEYS if not verdict_on(key)] == []
    assert verdict_on("infer.attn_type=npu").verdict == "refused" and not verdict_on("infer.absent")


@pytest.mark.parametrize(("given", "outcome"), IN_RECIPES.items())
def test_every_flag_and_field_of_a_recipe(given, outcome):
    result = Translation()
    result.values |= {"@ranks": 2, "@dp_attention": "dp-att" not in given, "infer.mtp_size": 2}
    result.apply_flags(given) if given.startswith("--") else result.apply(*given.split(" ", 1))
    check(result.compose(lambda values: compose_config(first=values)), result.notes, outcome)


@pytest.mark.parametrize(("given", "outcome"), VARIABLES.items())
def test_every_variable_of_a_worker(given, outcome):
    deployment = deploy(**dict(each.split("=", 1) for each in given.split(";")))
    check(deployment.config, deployment.notes, outcome)


def test_those_are_all_the_variables():
    tried = {given.partition("=")[0] for given in VARIABLES}
    later = {"MODEL_NAME", "TOOL_CALL_PARSER", "REASONING_PARSER", "MAX_CONCURRENCY"}
    assert len(tried) == 46
    assert {name.upper() for name, flag in FLAGS.items() if flag.variable} == tried | later


def test_empty_variables_and_toggles_that_are_off_change_nothing():
    plain = deploy()
    assert deploy(**{name.upper(): "" for name in FLAGS if name != "model_name"}) == plain
    assert deploy(DISABLE_RADIX_CACHE="off", ENABLE_MLA="false", EFFICIENT_WEIGHT_LOAD="0") == plain
    assert (plain.config.serve.host, plain.config.serve.port, plain.concurrency) == (
        "127.0.0.1",
        30000,
        300,
    )
    assert deploy(API_KEY="k").config.serve.host == "0.0.0.0"


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"MODEL_NAME": ""}, "MODEL_NAME is not set"),
        ({"QUANTIZATION": "squeezellm"}, "use an AWQ or GPTQ checkpoint"),
        ({"QUANTIZATION": "awq", "MODEL_NAME": "DeepSeek-R1"}, "the checkpoint is fp8"),
        ({"PORT": "http"}, "serve.port is PORT"),
        ({"DATA_PARALLEL_SIZE": "0"}, "DATA_PARALLEL_SIZE can't be 0"),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_named(environment, message):
    with pytest.raises(ChituError, match=re.escape(message)):
        deploy(**environment)


def test_a_quantised_checkpoint_that_matches_is_left_alone(tmp_path):
    edit_config(
        save_checkpoint(tmp_path, "llama"),
        lambda c: c | {"quantization_config": {"quant_method": "gptq"}},
    )
    assert deploy(tmp_path, QUANTIZATION="marlin").config.quant is None


def test_the_reference_page_is_up_to_date():
    assert (ROOT / "docs/formats.md").read_text() == GENERATOR["page"]()
