"""What each of SGLang's and vLLM's flags means here. Recipes' fields, a worker's variables and the
LLM class's arguments are the same names, spelt their own way. docs/formats.md is made from this.

In what a row sets, {} stands for the value. A key that starts with @ is not a setting: it is
resolved together with others, in compat/translation.py or by the launcher."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from chitu.config.schema import InferConfig

ON, OFF = ("true", "1", "yes"), ("false", "0", "no")


Verdict = Literal["honoured", "translated", "always so", "refused"]


@dataclass(frozen=True)
class Effect:
    """What a flag does: the values that it sets, and what the user is told."""

    verdict: Verdict
    sets: Mapping[str, Any] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Flag:
    """A row of the table."""

    effect: Effect | None = None  # of any value that is not among the choices
    choices: Mapping[str, Effect] = field(default_factory=dict)
    takes: Literal["a value", "values", "nothing"] = "a value"
    variable: bool = False  # a worker reads it from its environment
    # From one word to the value, or to a list where it takes values. May raise ValueError.
    read: Callable[[str], Any] = str
    secret: bool = False  # its value stays out of messages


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


def boolean(key: str, *, on: Any = True, off: Any = False) -> Flag:
    return switch(sets(key, on), sets(key, off))


def toggle(effect: Effect, off: Effect | None = None) -> Flag:
    return switch(effect, off, variable=True)


def variable(effect: Effect | None = None, **choices: Effect) -> Flag:
    return Flag(effect, choices, variable=True)


def each(effect: Effect, *values: str) -> dict[str, Effect]:
    return dict.fromkeys(values, effect)


def positive(text: str | int) -> int:
    if not re.fullmatch(r"\s*0*[1-9]\d*\s*", str(text)):
        raise ValueError("it takes a whole number from 1 up")
    return int(text)


def token_count(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)([kKmM])\s*", text)):
        return positive(text)
    unit = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
    return positive(int(Decimal(match[1]) * unit))


def tokens_in_a_step(drafts: str | int) -> int:
    """The model's own token counts too."""
    return positive(drafts) + 1


def listed(text: str) -> list[str]:
    return re.findall(r"[^][,\s]+", text)


def origins(text: str) -> list[str]:
    """A list in JSON, which may have lost its quotes to the shell, or origins alone."""
    return re.findall(r"""[^],\s"'[](?:\[[\w:.]+\]|[^],\s"'[])*""", text)


def name(text: str) -> list[str]:
    return [text]


def api_key(text: str) -> list[dict[str, str]]:
    if not text.strip():  # as from a variable that is not set
        raise ValueError("a key can't be empty")
    return [{"key": text}]


def lora_module(text: str) -> list[tuple[str, str]]:
    """NAME=PATH, or JSON: vLLM's object with `name` and `path`, or paths by name."""
    if not text.lstrip().startswith("{"):
        name, _, path = text.partition("=")
        named = {name: path}
    elif "path" in (named := json.loads(text)):
        named = {named.get("name", ""): named["path"]}
    if not all(name and isinstance(path, str) and path for name, path in named.items()):
        raise ValueError("it takes NAME=PATH")
    return list(named.items())


def image_limit(text: str) -> int:
    """From vLLM's counts by kind, in JSON or as image=2,video=0."""
    if "image" not in text:
        return InferConfig.max_images
    if not (found := re.search(r"image\W+(?:count\W+)?(?<!-)(\d+)", text)):
        raise ValueError('it takes counts such as {"image": 2}')
    return int(found[1])


def loader_threads(text: str) -> int:
    text = text.replace('\\"', '"')  # recipes escape it for a second shell
    options = _object(text, "enable_multithread_load", "num_threads")
    return positive(options.get("num_threads", 8)) if options.get("enable_multithread_load") else 1


def speculation(text: str) -> dict[str, Any]:
    """The settings for vLLM's speculative_config."""
    lookup = ("prompt_lookup_max", "prompt_lookup_min")
    options = _object(text, "method", "model", "num_speculative_tokens", *lookup)
    model = options.get("model")
    method = str(options.get("method") or model).strip("[]")
    if method == "ngram":
        settings: dict[str, Any] = {"infer.drafter": "ngram"}
    elif options.get("method") and method.rpartition("_")[2] == "mtp":
        settings = {"infer.drafter": "mtp"} | ({"infer.mtp_path": model} if model else {})
    elif model and options.get("method") in (None, "draft_model"):
        settings = {"infer.drafter": "model", "infer.draft_model": model}
    else:
        raise ValueError('its "method" must be "ngram", "mtp", or "draft_model" with a "model"')
    if (drafts := options.get("num_speculative_tokens")) is not None:
        settings["infer.mtp_size"] = tokens_in_a_step(drafts)
    return settings


def _object(text: str, *known: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise ValueError("it takes an object in JSON")
    if unknown := options.keys() - set(known):
        raise ValueError(f"chitu does not know {', '.join(sorted(unknown))}")
    return options


DEPLOYED_PORT = 30000  # of a worker or a recipe that names none, as in SGLang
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
AS_STORED = sets("@quantization", note="the checkpoint must be stored that way")
EDIT_CONFIG = refused("change config.json in a local copy of the checkpoint")
AT_A_PROXY = refused("do that in a reverse proxy")
RENDEZVOUS = refused("set infer.rendezvous=HOST:PORT")
LEVELS = {"warn": "warning"} | {
    name: name for name in ("debug", "info", "warning", "error", "critical")
}

# vLLM's names for the formats that have another here.
TOOL_PARSERS = {"qwen3_xml": "qwen3_coder"} | {
    f"deepseek_{version}": f"deepseek{version}" for version in ("v3", "v31", "v32", "v4")
}
REASONING_PARSERS = {"glm47": "glm45"} | {
    f"deepseek_{version}": f"deepseek-{version}" for version in ("r1", "v3", "v4")
}

FLAGS: dict[str, Flag] = {
    # The model
    "model_name": variable(sets("models", note="a Hub id, a folder or a preset")),
    "served_model_name": Flag(
        sets("@names", note="replies carry the first; with one model, a request may name any"),
        takes="values",
        variable=True,
        read=name,
    ),
    "tokenizer_path": variable(sets("models.tokenizer_path")),
    "tokenizer_mode": variable(**each(sets("models.tokenizer_mode"), "auto", "slow")),
    "skip_tokenizer_init": toggle(sets("models.tokenizer_mode", "none")),
    "trust_remote_code": toggle(
        sets("models.trust_remote_code", True), sets("models.trust_remote_code", False)
    ),
    "chat_template": variable(sets("models.chat_template")),
    "chat_template_content_format": Flag(
        refused("use string"), each(always("a template gets content as text"), "auto", "string")
    ),
    "default_chat_template_kwargs": Flag(refused("send chat_template_kwargs in each request")),
    "enable_auto_tool_choice": switch(
        always("the model may call the tools that a request offers"),
        refused("use --tool-call-parser none"),
    ),
    "tool_call_parser": variable(
        sets("models.tool_call_parser"),
        **{k: sets("models.tool_call_parser", v) for k, v in TOOL_PARSERS.items()},
        **each(
            refused("leave it out, and chitu asks the model for a format that it reads"),
            *("pythonic", "llama4_pythonic"),
        ),
    ),
    "enable_reasoning": switch(
        always("reasoning is parsed where the template has it"),
        sets("models.reasoning_parser", "none"),
    ),
    "reasoning_parser": variable(
        sets("models.reasoning_parser"),
        **{k: sets("models.reasoning_parser", v) for k, v in REASONING_PARSERS.items()},
    ),
    "context_length": Flag(
        sets("infer.max_seq_len", note="32k is 32,000 and 32K is 32,768"),
        each(sets("infer.max_seq_len", "auto"), "-1", "auto"),
        variable=True,
        read=token_count,
    ),
    "generation_config": Flag(
        refused("send the sampling fields in each request"),
        {"auto": always("the checkpoint's generation_config.json gives the defaults")},
    ),
    "override_generation_config": Flag(refused("send the sampling fields in each request")),
    "hf_overrides": Flag(EDIT_CONFIG),
    "rope_scaling": Flag(EDIT_CONFIG),
    "revision": Flag(
        refused("fetch it with `hf download --revision`, and give its folder"),
        {"main": always("the main branch is downloaded")},
    ),
    "download_dir": Flag(refused("set the variable HF_HUB_CACHE")),
    "hf_token": Flag(refused("set the variable HF_TOKEN"), secret=True),
    "task": Flag(
        refused("chitu generates, embeds and reranks"),
        each(sets("models.task"), "auto", "generate", "embed", "score")
        | {"embedding": sets("models.task", "embed")},
    ),
    "runner": Flag(
        refused("set models.task"),
        each(sets("models.task"), "auto", "generate")
        | {"pooling": becomes({}, "the checkpoint's files give its task, or else --task does")},
    ),
    "language_model_only": switch(sets("infer.max_images", 0)),
    "limit_mm_per_prompt": Flag(
        sets("infer.max_images", note="its count for `image`; videos and audio are never taken"),
        read=image_limit,
    ),
    "allowed_media_domains": Flag(sets("serve.image_hosts"), takes="values", read=listed),
    "enable_lora": switch(sets("@lora", True, "room for 4 adapters, unless some are named")),
    "lora_modules": Flag(
        sets("@adapters", note="serve.lora_modules, each as NAME=PATH or in JSON"),
        takes="values",
        read=lora_module,
    ),
    "max_loras": Flag(sets("infer.max_loras")),
    "max_lora_rank": Flag(sets("infer.max_lora_rank")),
    "load_format": variable(
        **each(sets("models.load_format"), "auto", "safetensors"),
        gguf=becomes({"models.load_format": "auto"}, "a GGUF model is known by its name"),
        pt=sets("models.load_format", "bin"),
        npcache=becomes({"models.load_format": "bin"}, "the .bin files themselves"),
        dummy=sets("debug.skip_model_load", True),
    ),
    "model_loader_extra_config": Flag(
        sets("infer.load_threads", note="its threads"), read=loader_threads
    ),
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
        **each(
            sets("@quantization", note="floats are quantised as they load"), "int8", "int4", "mxfp4"
        ),
        **each(AS_STORED, "compressed-tensors", "fbgemm_fp8", "gguf", "quark"),
        **each(AS_STORED, "modelopt", "modelopt_fp4"),
        none=sets("quant", None),
        squeezellm=refused("use an AWQ or GPTQ checkpoint"),
    ),
    "kv_cache_dtype": Flag(
        refused("use auto or fp8"),
        each(sets("infer.kv_cache_dtype"), "auto", "fp8_e4m3")
        | {"fp8": sets("infer.kv_cache_dtype", "fp8_e4m3")},
    ),
    "attention_reduce_in_fp32": toggle(always("attention adds up in float32")),
    # The server
    "host": variable(sets("serve.host", note="0.0.0.0 for a worker with a key, if not given")),
    "port": variable(
        sets("serve.port", note=f"{DEPLOYED_PORT} for a worker or a recipe, if not given")
    ),
    "additional_ports": Flag(
        sets("@ports", note="for the links to replicas; a lone engine needs none"),
        takes="values",
        variable=True,
        read=listed,
    ),
    "uds": Flag(refused("use --host and --port")),
    "api_key": Flag(
        Effect(
            "honoured",
            {"serve.api_keys": "{}", "serve.validate_api_key": True},
            "all but /health and the chat page's files then need a key",
        ),
        takes="values",
        variable=True,
        read=api_key,
        secret=True,
    ),
    "allowed_origins": Flag(sets("serve.cors_origins"), takes="values", read=origins),
    "allow_credentials": switch(refused("have pages send the API key in a header")),
    "ssl_certfile": Flag(sets("serve.ssl_certfile")),
    "ssl_keyfile": Flag(sets("serve.ssl_keyfile")),
    "ssl_cert_reqs": Flag(AT_A_PROXY, {"0": always("clients need no certificate")}),
    "ssl_ca_certs": Flag(AT_A_PROXY),
    "ssl_ciphers": Flag(AT_A_PROXY),
    "enable_ssl_refresh": switch(AT_A_PROXY),
    "root_path": Flag(AT_A_PROXY),
    "middleware": Flag(AT_A_PROXY),
    "enable_request_id_headers": switch(always("replies have an X-Request-Id")),
    "enable_prompt_tokens_details": switch(always("usage counts the cached tokens")),
    "enable_metrics": switch(always("GET /metrics is served")),
    "config": Flag(refused("give its lines as flags, or use --config-dir and --config-name")),
    "file_storage_pth": variable(sets("serve.storage_dir")),
    "stream_interval": variable(sets("serve.stream_interval")),
    "tokenizer_worker_num": Flag(sets("serve.tokenizer_workers")),
    "max_concurrency": variable(
        sets("@concurrency", note="serverless jobs at once; 300, if not given")
    ),
    "log_level": variable(**{k: sets("serve.log_level", v) for k, v in LEVELS.items()}),
    "log_level_http": variable(
        **{k: sets("serve.log_level_http", v) for k, v in LEVELS.items()},
        trace=becomes({"serve.log_level_http": "debug"}, "the level debug"),
    ),
    "disable_uvicorn_access_log": boolean("serve.log_level_http", on="warning", off="info"),
    "log_requests": toggle(sets("serve.log_requests", True)),
    "enable_log_requests": boolean("serve.log_requests"),
    "disable_log_requests": boolean("serve.log_requests", on=False, off=True),
    "disable_log_stats": switch(sets("metrics.log_interval", 10**9)),
    "decode_log_interval": Flag(sets("metrics.log_steps")),
    "show_time_cost": toggle(sets("metrics.log_phases", True)),
    "watchdog_timeout": Flag(sets("infer.watchdog_timeout")),
    "random_seed": variable(sets("infer.seed")),
    # Memory and scheduling
    "gpu_memory_utilization": Flag(sets("infer.memory_utilization", note="on a CPU too")),
    "kv_cache_memory_bytes": Flag(refused("size the cache in tokens, with --max-total-tokens")),
    "num_gpu_blocks_override": Flag(sets("infer.num_blocks")),
    "swap_space": Flag(becomes({}, "no swap space, as a preempted request is computed again")),
    "cpu_offload_gb": Flag(
        refused("use infer.cpu_experts, --quantization, more GPUs, or --device cpu"),
        each(always("weights stay on their device"), "0", "0.0"),
    ),
    "mem_fraction_static": variable(sets("infer.static_memory_fraction")),
    "max_total_tokens": variable(sets("infer.max_total_tokens")),
    "page_size": Flag(sets("infer.page_size")),
    "swa_full_tokens_ratio": Flag(sets("infer.window_cache_ratio")),
    "enable_prefix_caching": boolean("infer.prefix_cache"),
    "disable_radix_cache": toggle(sets("infer.prefix_cache", False)),
    "disagg_decode_enable_radix_cache": switch(
        sets("infer.prefix_cache", True), sets("infer.prefix_cache", False)
    ),
    "max_running_requests": variable(sets("infer.max_reqs")),
    "max_num_seqs": Flag(
        sets("@rank_requests", note="infer.max_reqs, for each data-parallel rank")
    ),
    "max_num_reqs": variable(sets("@slots", note="requests that run or wait, so serve.max_queue")),
    "chunked_prefill_size": variable(
        sets("infer.prefill_chunk_size"), **{"-1": sets("infer.prefill_chunk_size", None)}
    ),
    "max_num_batched_tokens": Flag(
        sets("@rank_tokens", note="infer.prefill_chunk_size, for each data-parallel rank"),
        read=token_count,
    ),
    "enable_chunked_prefill": switch(
        always("long prompts are read in chunks"), sets("infer.prefill_chunk_size", None)
    ),
    "async_scheduling": boolean("infer.schedule_overlap"),
    "scheduling_policy": Flag(
        choices={
            "fcfs": sets("scheduler.type"),
            "priority": becomes(
                {"scheduler.type": "request_preset,fcfs"}, "the priorities of API keys"
            ),
        }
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
    "guided_decoding_backend": Flag(becomes({}, "llguidance, which enforces every grammar")),
    "disable_regex_jump_forward": toggle(sets("infer.jump_forward", False)),
    # Ranks
    "tensor_parallel_size": variable(
        sets("@ranks", note="infer.tp_size, or all of a stage's ranks under DP attention")
    ),
    "pipeline_parallel_size": Flag(sets("infer.pp_size")),
    "expert_parallel_size": Flag(sets("infer.ep_size")),
    "enable_expert_parallel": switch(
        sets("@expert_parallel", True, "infer.ep_size is all of a stage's ranks"),
        sets("@expert_parallel", False),
    ),
    "enable_dp_attention": switch(sets("@dp_attention", True, "its ranks are infer.dp_size")),
    "data_parallel_size": variable(
        sets("@replicas", note="infer.dp_size; for `chitu worker`, replicas behind a router")
    ),
    "load_balance_method": variable(
        **each(sets("@balance", note="over replicas or DP ranks"), "round_robin", "shortest_queue")
    ),
    "prefill_round_robin_balance": switch(sets("@balance", "round_robin", "on prefill workers")),
    "nnodes": variable(sets("infer.num_nodes")),
    "node_rank": variable(sets("infer.node_rank")),
    "nccl_init_addr": variable(sets("infer.rendezvous")),
    "master_addr": Flag(RENDEZVOUS),
    "master_port": Flag(RENDEZVOUS),
    "distributed_executor_backend": Flag(
        refused("leave it out; several nodes take --nnodes, --node-rank and infer.rendezvous"),
        each(always("each rank is a process of its own"), "mp", "uni"),
    ),
    "disable_custom_all_reduce": switch(always("GPUs reduce through torch.distributed")),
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
    "kv_transfer_config": Flag(refused("use `chitu cluster --prefill X --decode Y`")),
    "disaggregation_transfer_backend": Flag(
        choices={
            "mooncake": sets(TRANSPORT),
            **each(becomes({TRANSPORT: "zmq"}, "chitu's default transport"), "mori", "nixl"),
        }
    ),
    # Kernels
    "device": Flag(sets("infer.device")),
    "attention_backend": Flag(
        choices={
            **each(sets("infer.attn_type", "triton"), "triton", "triton_attn"),
            "flashinfer": sets("infer.attn_type", "flash_infer"),
            "flashmla": sets("infer.attn_type", "flash_mla"),
            **each(
                becomes({"infer.attn_type": "auto"}, "the best at hand"),
                "aiter",
                "dsv4",
                "fa3",
                "flash_attn",
            ),
        }
    ),
    "disable_flashinfer": toggle(sets("infer.flashinfer_attention", False)),
    "disable_flashinfer_sampling": toggle(sets("infer.flashinfer_sampling", False)),
    "enable_mla": toggle(sets("infer.mla_absorb", "absorb-without-precomp")),
    "enforce_eager": boolean("infer.use_cuda_graph", on=False, off="auto"),
    "disable_cuda_graph": toggle(sets("infer.use_cuda_graph", False)),
    "cuda_graph_bs": Flag(sets("infer.cuda_graph_bs"), takes="values", read=listed),
    "cuda_graph_bs_range": Flag(sets("infer.cuda_graph_bs")),
    "enable_torch_compile": toggle(sets("infer.torch_compile", True)),
    "compilation_config": Flag(refused("use --enable-torch-compile and --cuda-graph-bs")),
    "disable_disk_cache": toggle(sets("infer.compile_cache", False)),
    # Speculation
    "speculative_config": Flag(
        becomes(
            {"@speculation": "{}"},
            "infer.drafter, draft_model and mtp_size; chitu chooses the lengths that ngram matches",
        ),
        read=speculation,
    ),
    "speculative_algorithm": Flag(
        choices={
            "nextn": sets("infer.drafter", "mtp"),
            "standalone": sets("infer.drafter", "model"),
            "ngram": sets("infer.drafter", "ngram"),
        }
    ),
    "speculative_num_steps": Flag(
        sets("infer.mtp_size", note="one more than this"), read=tokens_in_a_step
    ),
    "speculative_num_draft_tokens": Flag(sets("infer.mtp_size")),
    "speculative_eagle_topk": Flag(refused("use 1"), {"1": always("drafts are a chain")}),
    "speculative_draft_model_path": Flag(
        becomes({"@draft_path": "{}"}, "infer.mtp_path, or infer.draft_model under standalone")
    ),
    "speculative_attention_mode": Flag(always("the decoding kernel checks drafts")),
}

# More names for those rows. One that starts with a dash is typed just so.
ALIASES = {
    "model_name": ("model", "model_path"),
    "tokenizer_path": ("tokenizer",),
    "context_length": ("max_model_len",),
    "quantization": ("-q",),
    "log_level_http": ("uvicorn_log_level",),
    "random_seed": ("seed",),
    "page_size": ("block_size",),
    "tensor_parallel_size": ("-tp", "tp", "tp_size"),
    "pipeline_parallel_size": ("-pp", "pp_size"),
    "expert_parallel_size": ("ep", "ep_size"),
    "enable_expert_parallel": ("-ep",),
    "data_parallel_size": ("-dp", "dp", "dp_size"),
    "nccl_init_addr": ("dist_init_addr",),
    "enable_two_batch_overlap": ("enable_dbo",),
    "cuda_graph_bs": ("cudagraph_capture_sizes",),
    "compilation_config": ("-cc",),
    "speculative_config": ("-sc",),
}
BY_NAME = FLAGS | {alias: FLAGS[name] for name, aliases in ALIASES.items() for alias in aliases}

# The setting that each of these is settled into.
SETTLED = {
    "@names": "serve.served_model_name",
    "@quantization": "quant",
    "@rank_requests": "infer.max_reqs",
    "@rank_tokens": "infer.prefill_chunk_size",
    "@step_tokens": "infer.prefill_chunk_size",
    "@slots": "serve.max_queue",
    "@caution": "scheduler.conservativeness",
    "@ranks": "infer.tp_size",
    "@replicas": "infer.dp_size",
    "@dp_attention": "infer.dp_size",
    "@expert_parallel": "infer.ep_size",
    "@balance": "scheduler.dp_balance",
    "@speculation": "infer.drafter",
    "@draft_path": "infer.draft_model",
}


def name_of(spelling: str) -> str:
    """Of --page-size, --page_size, page_size or PAGE_SIZE."""
    if spelling.startswith("-") and not spelling.startswith("--"):
        return spelling
    return spelling.removeprefix("--").replace("-", "_").lower()


def find(spelling: str) -> tuple[Flag | None, bool]:
    """The row, and whether it is a switch that --no- turns off."""
    if flag := BY_NAME.get(name := name_of(spelling)):
        return flag, False
    flag = BY_NAME.get(name.removeprefix("no_"))
    return (flag, True) if flag and flag.takes == "nothing" else (None, False)


def settings_of(*effects: Effect | None) -> list[str]:
    """The keys that they end up in."""
    keys = (SETTLED.get(key, key) for effect in effects if effect for key in effect.sets)
    return [key for key in dict.fromkeys(keys) if not key.startswith("@")]
