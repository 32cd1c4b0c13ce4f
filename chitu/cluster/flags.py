"""What each of SGLang's flags means here. Recipes' fields and a worker's variables are the same
names, spelt their own way. docs/formats.md is made from this table.

In what a row sets, {} stands for the value. A key that starts with @ is no setting yet: it is
settled together with others, in translation.py or by the launcher.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["honoured", "translated", "always so", "refused"]


@dataclass(frozen=True)
class Effect:
    verdict: Verdict
    sets: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Flag:
    effect: Effect | None = None  # of any value that is not among the choices
    choices: Mapping[str, Effect] = field(default_factory=dict)
    takes: Literal["a value", "values", "nothing"] = "a value"
    variable: bool = False  # a worker reads it from its environment


def sets(key: str, value: Any = "{}", note: str = "") -> Effect:
    return Effect("honoured", {key: value}, note)


def becomes(settings: Mapping[str, Any], note: str) -> Effect:
    return Effect("translated", settings, note)


def always(note: str) -> Effect:
    return Effect("always so", note=note)


def refused(note: str) -> Effect:
    return Effect("refused", note=note)


def switch(effect: Effect, off: Effect | None = None, *, variable: bool = False) -> Flag:
    choices = {"true": effect, "false": off or Effect("honoured")}
    return Flag(choices=choices, takes="nothing", variable=variable)


def toggle(effect: Effect) -> Flag:
    return switch(effect, variable=True)


def variable(effect: Effect | None = None, **choices: Effect) -> Flag:
    return Flag(effect, choices, variable=True)


def each(effect: Effect, *values: str) -> dict[str, Effect]:
    return dict.fromkeys(values, effect)


TRANSPORT = "dp_config.router.pd_disaggregation.transport"
ALL_TO_ALL = becomes(
    {
        "infer.moe.prefill_token_dispatcher": "deepep-nl",
        "infer.moe.decode_token_dispatcher": "deepep-ll",
    },
    "chitu's own all-to-all",
)
QUANTISED = "a quantised checkpoint must match"
FOUR_BITS = becomes(
    {"@quantization": "{}"}, f"chitu's 4-bit kernels: {QUANTISED}, and floats become int4"
)
LEVELS = {"warn": "warning"} | {
    name: name for name in ("debug", "info", "warning", "error", "critical")
}

FLAGS: dict[str, Flag] = {
    # The model
    "model_name": variable(sets("@model", note="a Hub id, a folder or a preset")),
    "served_model_name": variable(sets("serve.served_model_name")),
    "tokenizer_path": variable(sets("models.tokenizer_path")),
    "tokenizer_mode": variable(**each(sets("models.tokenizer_mode"), "auto", "slow")),
    "skip_tokenizer_init": toggle(sets("models.tokenizer_mode", "none")),
    "trust_remote_code": toggle(sets("models.trust_remote_code", True)),
    "chat_template": variable(sets("models.chat_template")),
    "tool_call_parser": variable(sets("models.tool_call_parser")),
    "reasoning_parser": variable(sets("models.reasoning_parser")),
    "context_length": variable(sets("infer.max_seq_len", note="the model's own, if not given")),
    "load_format": variable(
        **each(sets("models.load_format"), "auto", "safetensors"),
        pt=sets("models.load_format", "bin"),
        npcache=becomes({"models.load_format": "bin"}, "the .bin files themselves"),
        dummy=sets("debug.skip_model_load", True),
    ),
    "model_loader_extra_config": Flag(sets("@loader", note="its threads are infer.load_threads")),
    "efficient_weight_load": toggle(always("weights are converted as they stream in")),
    # Number formats
    "dtype": variable(
        auto=sets("dtype", None),
        **each(sets("dtype", "float16"), "half", "float16"),
        bfloat16=sets("dtype"),
        **each(sets("dtype", "float32"), "float", "float32"),
    ),
    "quantization": variable(
        fp8=sets("@quantization", note=f"{QUANTISED}, and floats become FP8"),
        **each(FOUR_BITS, "awq", "gptq", "marlin", "awq_marlin", "gptq_marlin", "bitsandbytes"),
        squeezellm=refused("use an AWQ or GPTQ checkpoint"),
    ),
    "kv_cache_dtype": Flag(choices=each(sets("infer.kv_cache_dtype"), "auto", "fp8_e4m3")),
    "attention_reduce_in_fp32": toggle(always("attention adds up in float32")),
    # The server
    "host": variable(sets("serve.host", note="0.0.0.0 for a worker with a key, if not given")),
    "port": variable(sets("serve.port", note="30000, if not given")),
    "additional_ports": Flag(
        sets("@ports", note="for the links to replicas; a lone engine needs none"),
        takes="values",
        variable=True,
    ),
    "api_key": variable(sets("@api_key", note="every route but /health then needs it")),
    "file_storage_pth": variable(sets("serve.storage_dir")),
    "stream_interval": variable(sets("serve.stream_interval")),
    "tokenizer_worker_num": Flag(sets("serve.tokenizer_workers")),
    "max_concurrency": variable(
        sets("@concurrency", note="serverless jobs at once; 300, if not given")
    ),
    "log_level": variable(**{k: sets("serve.log_level", v) for k, v in LEVELS.items()}),
    "log_level_http": variable(**{k: sets("serve.log_level_http", v) for k, v in LEVELS.items()}),
    "log_requests": toggle(sets("serve.log_requests", True)),
    "decode_log_interval": Flag(sets("metrics.log_steps")),
    "show_time_cost": toggle(sets("metrics.log_phases", True)),
    "watchdog_timeout": Flag(sets("infer.watchdog_timeout")),
    "random_seed": variable(sets("infer.seed")),
    # Memory and scheduling
    "mem_fraction_static": variable(sets("infer.static_memory_fraction")),
    "max_total_tokens": variable(sets("infer.max_total_tokens")),
    "page_size": Flag(sets("infer.page_size")),
    "swa_full_tokens_ratio": Flag(sets("infer.window_cache_ratio")),
    "disable_radix_cache": toggle(sets("infer.prefix_cache", False)),
    "disagg_decode_enable_radix_cache": switch(
        sets("infer.prefix_cache", True), sets("infer.prefix_cache", False)
    ),
    "max_running_requests": variable(sets("infer.max_reqs")),
    "max_num_reqs": variable(sets("@slots", note="requests that run or wait, so serve.max_queue")),
    "chunked_prefill_size": variable(
        sets("infer.prefill_chunk_size"), **{"-1": sets("infer.prefill_chunk_size", None)}
    ),
    "max_prefill_tokens": variable(sets("@step_tokens", note="caps infer.prefill_chunk_size")),
    "min_batch_size": Flag(always("a step never waits for more requests")),
    "schedule_policy": variable(
        **each(sets("scheduler.type", "request_preset,{}"), "lpm", "random", "fcfs", "dfs-weight")
    ),
    "schedule_conservativeness": variable(
        sets("@caution", note="scales scheduler.conservativeness")
    ),
    "enable_prefill_delayer": switch(sets("scheduler.prefill_delay", 8)),
    "disable_regex_jump_forward": toggle(sets("infer.jump_forward", False)),
    # Ranks
    "tensor_parallel_size": variable(sets("@ranks", note="all of a worker's ranks")),
    "enable_dp_attention": switch(sets("@dp_attention", True, "its ranks are infer.dp_size")),
    "data_parallel_size": variable(sets("@replicas", note="replicas behind a router")),
    "load_balance_method": variable(
        **each(sets("@balance", note="over replicas or DP ranks"), "round_robin", "shortest_queue")
    ),
    "prefill_round_robin_balance": switch(sets("@balance", "round_robin", "on the prefill side")),
    "nnodes": variable(sets("infer.num_nodes")),
    "node_rank": variable(sets("infer.node_rank")),
    "nccl_init_addr": variable(sets("infer.rendezvous")),
    "enable_p2p_check": toggle(sets("infer.p2p_check", True)),
    "moe_dense_tp_size": Flag(
        refused("use 1, or leave it out"), {"1": sets("infer.replicate_dense_mlp", True)}
    ),
    "enable_dp_lm_head": switch(sets("infer.dp_local_head", True)),
    "moe_a2a_backend": Flag(choices=each(ALL_TO_ALL, "mori", "deepep")),
    "deepep_mode": Flag(choices=each(ALL_TO_ALL, "normal", "low_latency", "auto")),
    "ep_dispatch_algorithm": Flag(
        choices={
            "fake": sets("@fake_routing", True, "debug.force_moe_balance, with --fake-routing")
        }
    ),
    "enable_two_batch_overlap": switch(sets("infer.moe.two_batch_overlap", True)),
    "disable_shared_experts_fusion": switch(sets("infer.fuse_shared_experts", False)),
    "disaggregation_transfer_backend": Flag(
        choices={
            "mooncake": sets(TRANSPORT),
            **each(becomes({TRANSPORT: "zmq"}, "chitu's default transport"), "mori", "nixl"),
        }
    ),
    # Kernels
    "attention_backend": Flag(
        choices={
            "triton": sets("infer.attn_type"),
            "flashinfer": sets("infer.attn_type", "flash_infer"),
            "flashmla": sets("infer.attn_type", "flash_mla"),
            **each(
                becomes({"infer.attn_type": "auto"}, "the best at hand"), "aiter", "dsv4", "fa3"
            ),
        }
    ),
    "disable_flashinfer": toggle(sets("infer.flashinfer_attention", False)),
    "disable_flashinfer_sampling": toggle(sets("infer.flashinfer_sampling", False)),
    "enable_mla": toggle(sets("infer.mla_absorb", "absorb-without-precomp")),
    "disable_cuda_graph": toggle(sets("infer.use_cuda_graph", False)),
    "cuda_graph_bs": Flag(sets("infer.cuda_graph_bs"), takes="values"),
    "cuda_graph_bs_range": Flag(sets("infer.cuda_graph_bs")),
    "enable_torch_compile": toggle(sets("infer.torch_compile", True)),
    "disable_disk_cache": toggle(sets("infer.compile_cache", False)),
    # Speculation
    "speculative_algorithm": Flag(
        choices={"nextn": sets("infer.drafter", "mtp"), "ngram": sets("infer.drafter", "ngram")}
    ),
    "speculative_eagle_topk": Flag(refused("use 1"), {"1": always("drafts are a chain")}),
    "speculative_draft_model_path": Flag(sets("infer.mtp_path")),
    "speculative_attention_mode": Flag(always("the decoding kernel checks drafts")),
}
