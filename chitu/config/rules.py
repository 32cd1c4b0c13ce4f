"""What types and ranges cannot say: legacy keys, cluster roles, conflicts and missing support."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from chitu.config.layout import Layout, parse_rendezvous
from chitu.config.schema import (
    Address,
    BenchmarkConfig,
    Config,
    InferConfig,
    MoeConfig,
    ReplicaConfig,
    ServeConfig,
    settings,
)
from chitu.errors import ChituError

logger = logging.getLogger(__name__)

Role = Literal["replica", "prefill", "decode"]
Section = TypeVar("Section", bound=Any)

# Settings for other vendors' hardware: the hardware, and the value to use instead.
FOREIGN = {
    ("infer.attn_type", "npu"): ("an Ascend NPU", "auto"),
    ("infer.npu_fusion_fp4", True): ("an Ascend NPU", "false"),
    ("infer.op_impl", "muxi_custom_kernel"): ("a MetaX GPU", "torch"),
}

# The size of page that a library's kernels read.
LIBRARY_PAGES = {"flash_mla": 64}
_BATCH_INVARIANT_VALUES = {
    "attn_type": ("auto", "triton"),
    "flashinfer_sampling": ("auto", False),
    "flashinfer_experts": (False,),
    "symmetric_memory": (False,),
    "torch_compile": (False,),
}

# The settings under `serve` that may differ among a server's models.
_PER_MODEL = {
    f"serve.{name}"
    for name in (
        *("served_model_name", "lora_modules", "lora_dir", "max_queue", "stream_interval"),
        *("tokenizer_workers", "log_requests"),
    )
}

# Groups that describe a script's workload, and the script that reads each.
WORKLOADS = {"benchmark": "benchmarks/benchmark_offline.sh", "request": "test/single_req_test.py"}

# Settings that mean something only with several ranks along one axis.
NEEDS_RANKS = {
    "scheduler.pp_config.pp_*": "infer.pp_size",
    "scheduler.dp_balance": "infer.dp_size",
    "scheduler.prefill_delay": "infer.dp_size",
    "infer.dp_local_head": "infer.dp_size",
}


def apply_rules(config: Config) -> Config:
    """The config as the engine should see it. Raises ChituError if it cannot be honoured."""
    config = apply_role(_match_library_page_size(map_legacy_keys(config)))
    config = _name_drafter(config)
    _check_conflicts(config)
    _check_gpu_settings(config.infer, config.precision)
    _check_ranks(config.infer)
    _check_benchmark(config.benchmark)
    _check_support(config)
    return _set(config, "models.name", config.models.name or config.models.location)


def check_together(configs: Sequence[Config]) -> None:
    """For the models of one server."""
    names = [each.served_name for each in configs]
    names += [name for each in configs for name in each.serve.lora_modules]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ChituError(f"two models or adapters are named {twice}: name each in serve.models")
    first = settings(configs[0])
    for config in configs:
        if config.dp_config.in_cluster:
            raise ChituError("a cluster serves one model. Use `chitu serve` without dp_config")
        if config.infer.num_nodes > 1:
            raise ChituError("several models must be on one node: leave out infer.num_nodes")
        for key, (_, value) in settings(config).items():
            is_shared = key.startswith(("serve.", "metrics.prometheus")) and key not in _PER_MODEL
            if is_shared and value != first[key].value:
                raise ChituError(f"{key} is the whole server's, so set it outside serve.models")


def without_workloads(config: Config) -> Config:
    return replace(config, **{group: getattr(Config(), group) for group in WORKLOADS})


def warn_of_workloads(config: Config) -> None:
    """For whatever serves with this config, and so leaves those groups unread."""
    unset = settings(without_workloads(config))
    for key, (_, value) in settings(config).items():
        if value != unset[key].value:
            reader = WORKLOADS[key.partition(".")[0]]
            logger.warning("%s=%s has no effect here: it is for %s", key, spell(value), reader)


def map_legacy_keys(config: Config) -> Config:
    if not config.infer.do_load:
        config = _map_to_successor(config, "infer.do_load", "debug.skip_model_load", True)
    if config.infer.soft_fp8:
        config = _map_to_successor(
            config, "infer.soft_fp8", "infer.raise_lower_bit_float_to", "bfloat16"
        )
    if config.infer.attn_type == "flash_attn":  # FlashInfer has FlashAttention's kernels
        logger.warning("flash_attn has no back end of its own; taking it as infer.attn_type=auto")
        config = _set(config, "infer.attn_type", "auto")
    section = "scheduler.pp_config"
    for phase, switch in [
        ("prefill", "prefill_num_tasks_divided_by_pp"),
        ("decode", "enforce_decode_num_tasks_max"),
    ]:
        old, new = f"{section}.{phase}_num_tasks", f"{section}.pp_micro_batch_size_{phase}"
        size = getattr(config.scheduler.pp_config, f"{phase}_num_tasks")
        if not getattr(config.scheduler.pp_config, switch):
            if size is None:
                raise ChituError(f"{section}.{switch}=false needs {old}; better, set {new} alone")
            config = _map_to_successor(config, old, new, size)
        elif size is not None:
            logger.warning("%s has no effect while %s is true; use %s", old, switch, new)
    return config


def listed_workers(cluster: ReplicaConfig) -> dict[Role, tuple[Address, ...]]:
    """A router's workers, in the order that a request visits them."""
    router = cluster.router
    if router.pd_disaggregation.enabled:
        return {"prefill": router.prefill_schedulers, "decode": router.decode_schedulers}
    return {"replica": router.dp_addresses[: cluster.dp_size]}


def worker_port(cluster: ReplicaConfig) -> int:
    """Where a worker listens for its router. Logs call it by this number."""
    return cluster.scheduler_base_port + cluster.dp_id


def routing_on_serve_port(config: Config) -> Config:
    """For a serve.port that was asked for: at its default, the value alone can't tell that."""
    cluster = config.dp_config
    if not cluster.router.is_router:
        return config
    router = replace(cluster.router, port=config.serve.port)
    return replace(config, dp_config=replace(cluster, router=router))


def apply_role(config: Config) -> Config:
    """Checks and applies what dp_config makes of a process: a router, a worker or neither."""
    cluster, serve = config.dp_config, config.serve
    beyond = {
        "serve.models": serve.models,
        "serve.lora_modules": serve.lora_modules,
        "serve.lora_dir": serve.lora_dir,
        "infer.max_loras": config.infer.lora_slots,
    }
    if cluster.in_cluster and any(beyond.values()):
        raise ChituError(
            f"a cluster serves one model with no adapters, so {next(filter(beyond.get, beyond))} "
            "can't be used in it. Use `chitu serve` without dp_config"
        )
    if cluster.router.is_router:
        return _as_router(config)
    if cluster.enabled:
        return _as_worker(config)
    defaults = settings(Config())
    changed = [key for key, (_, value) in settings(config).items() if value != defaults[key].value]
    if idle := [key for key in changed if key.startswith("dp_config.")]:
        logger.warning(
            "without dp_config.enabled or dp_config.router.is_router, these have no effect: %s",
            ", ".join(idle),
        )
    return config


def _as_router(config: Config) -> Config:
    cluster, router, usual = config.dp_config, config.dp_config.router, ServeConfig()
    listed = listed_workers(cluster).values()
    workers = [worker for of_a_role in listed for worker in of_a_role]
    if router.pd_disaggregation.enabled:
        if not all(listed):
            raise ChituError(
                "dp_config.router.pd_disaggregation.enabled needs workers in both "
                "dp_config.router.prefill_schedulers and dp_config.router.decode_schedulers"
            )
    else:
        if len(workers) < cluster.dp_size:
            raise ChituError(
                f"dp_config.dp_size is {cluster.dp_size}, and dp_config.router.dp_addresses has "
                f"{len(workers)}: list each worker, as in [{{host:127.0.0.1,port:29610}}]"
            )
        if router.decode_algorithm:
            logger.warning("dp_config.router.decode_algorithm has no effect without disaggregation")
    if len({(worker.host, worker.port) for worker in workers}) < len(workers):
        raise ChituError("dp_config.router lists a worker's address twice")
    if config.serve.host not in (usual.host, router.host):
        logger.warning("a router listens on dp_config.router.host, not on serve.host")
    port = router.port if config.serve.port == usual.port else config.serve.port
    return replace(config, serve=replace(config.serve, host=router.host, port=port))


def _as_worker(config: Config) -> Config:
    cluster, infer = config.dp_config, config.infer
    if worker_port(cluster) > 65535:
        raise ChituError("dp_config.scheduler_base_port + dp_config.dp_id is beyond 65535")
    for key in ("tp_size", "pp_size"):
        own, other = getattr(cluster, key), getattr(infer, key)
        if own != getattr(ReplicaConfig(), key):
            if other not in (1, own):
                raise ChituError(f"dp_config.{key}={own} and infer.{key}={other} disagree; set one")
            infer = replace(infer, **{key: own})
    return replace(config, infer=infer)


def _map_to_successor(config: Config, old: str, new: str, value: Any) -> Config:
    logger.warning("%s is a legacy key; taking it as %s=%s", old, new, spell(value))
    return _set(config, new, value)


def _match_library_page_size(config: Config) -> Config:
    infer = config.infer
    size = LIBRARY_PAGES.get(infer.attn_type)
    if not size or infer.page_size != InferConfig().page_size:
        return config
    logger.warning(
        "infer.attn_type=%s needs infer.page_size=%d: taking that", infer.attn_type, size
    )
    return _set(config, "infer.page_size", size)


def _name_drafter(config: Config) -> Config:
    """Giving a drafter's weights chooses that drafter."""
    for key, drafter in [("mtp_path", "mtp"), ("draft_model", "model")]:
        if getattr(config.infer, key) and config.infer.drafter == "auto":
            config = _set(config, "infer.drafter", drafter)
    infer = config.infer
    if infer.draft_model and infer.drafter != "model":
        raise ChituError(f"infer.draft_model is for infer.drafter=model, not {infer.drafter}")
    if infer.drafter == "model" and not (infer.draft_model or config.models.draft):
        raise ChituError(
            "infer.drafter=model needs a small model with the same tokenizer in infer.draft_model"
        )
    if infer.mtp_path and not infer.uses_mtp:
        raise ChituError("infer.mtp_path needs infer.drafter=mtp, and infer.mtp_size other than 1")
    if infer.drafter not in ("auto", "mtp") and infer.mtp_size == 1:
        logger.warning("infer.drafter=%s drafts nothing while infer.mtp_size is 1", infer.drafter)
    return config


def _check_conflicts(config: Config) -> None:
    if not config.models.location:
        raise ChituError("no checkpoint is named; add models.ckpt_dir=<folder or Hub id>")
    if config.infer.num_blocks == 0:
        raise ChituError("infer.num_blocks must be positive, or -1 to size the cache by memory")
    if config.infer.num_blocks > 0 and config.infer.max_total_tokens is not None:
        raise ChituError("infer.num_blocks and infer.max_total_tokens both size the cache; set one")
    if config.infer.prefix_cache_dir and not config.infer.prefix_cache:
        raise ChituError("infer.prefix_cache_dir needs infer.prefix_cache=true")
    if config.infer.prefix_cache_dir and config.dp_config.disaggregates:
        raise ChituError("infer.prefix_cache_dir can't be used on a prefill or decode worker")
    limited = config.infer.prefix_cache_gib != InferConfig().prefix_cache_gib
    if limited and not config.infer.prefix_cache_dir:
        logger.warning("infer.prefix_cache_gib has no effect without infer.prefix_cache_dir")
    if config.skip_preprocess and config.debug.skip_model_load:
        logger.warning("skip_preprocess=true loads what was saved, despite debug.skip_model_load")
    reads_none = config.skip_preprocess or config.debug.skip_model_load or config.debug.miniature
    if config.infer.mtp_path and reads_none:
        logger.warning("infer.mtp_path is not read, as these weights are preprocessed or random")
    if config.request.prompt_tokens_len == 0:
        raise ChituError("request.prompt_tokens_len must be positive, or -1 for built-in prompts")


def _check_gpu_settings(infer: InferConfig, precision: str) -> None:
    if not (batches := infer.graph_batches) or batches[0] < 1:
        raise ChituError(
            "infer.cuda_graph_bs takes auto, a list as in [1,2,4] or a range as in 1-128"
        )
    for key in ("cuda_graph_bs", "cuda_graph_tokens"):
        if getattr(infer, key) not in ("auto", ()) and infer.use_cuda_graph is False:
            logger.warning("infer.%s has no effect while infer.use_cuda_graph is false", key)
    if infer.graph_tokens and not infer.can_capture_prompts:
        raise ChituError(
            "infer.cuda_graph_tokens needs infer.dp_size=1, and a dispatcher other than deepep-nl"
        )
    if infer.cpu_experts and infer.moe.two_batch_overlap:
        raise ChituError("infer.cpu_experts can't be used with infer.moe.two_batch_overlap")
    if infer.cpu_experts and infer.fuse_shared_experts:
        raise ChituError("infer.fuse_shared_experts can't be used with infer.cpu_experts")
    if infer.symmetric_memory and (infer.tp_size not in (2, 4, 8) or precision == "float16"):
        raise ChituError(
            "infer.symmetric_memory=true needs infer.tp_size of 2, 4 or 8, and not float16"
        )
    for key, allowed in _BATCH_INVARIANT_VALUES.items():
        if infer.batch_invariant and getattr(infer, key) not in allowed:
            raise ChituError(
                f"infer.batch_invariant=true needs chitu's own kernels: leave infer.{key} unset"
            )


def _check_benchmark(benchmark: BenchmarkConfig) -> None:
    if not benchmark.num_reqs_list:
        raise ChituError("benchmark.num_reqs_list needs a batch size, as in [1,8]")
    if (benchmark.dataset == "sharegpt") != bool(benchmark.dataset_path):
        raise ChituError("benchmark.dataset=sharegpt and benchmark.dataset_path need each other")


def _check_ranks(infer: InferConfig) -> None:
    """The checks of parallelism that need no model."""
    layout, moe = Layout.of(infer), infer.moe
    for key, size, total, what in [
        ("ep_size", layout.ep, layout.stage, "infer.tp_size × infer.dp_size"),
        ("num_nodes", infer.num_nodes, layout.world, "the number of ranks"),
    ]:
        if total % size:
            sizes = ", ".join(str(n) for n in range(1, total + 1) if total % n == 0)
            raise ChituError(f"infer.{key}={size} must divide {what}, {total}: {sizes} would")
    for key, given, length in [
        ("pp_layer_partition", infer.pp_layer_partition, layout.pp),
        ("device_ids", infer.device_ids, layout.world),
    ]:
        if given is not None and len(given) != length:
            raise ChituError(f"infer.{key} has {len(given)} entries, and {layout} needs {length}")
    if infer.total_slots < layout.dp:
        raise ChituError("infer.max_reqs is a total, so it must be at least infer.dp_size")
    if layout.dp > 1 and "tp" in (moe.prefill_token_dispatcher, moe.decode_token_dispatcher):
        raise ChituError(
            "the dispatcher `tp` moves no tokens, so it needs infer.dp_size=1; "
            "use allgather, or deepep-nl and deepep-ll"
        )
    if moe.two_batch_overlap and layout.stage == 1:
        raise ChituError("infer.moe.two_batch_overlap needs infer.tp_size or infer.dp_size above 1")
    tolerance_given = moe.prefill_memory_tolerance != MoeConfig().prefill_memory_tolerance
    if tolerance_given and moe.prefill_token_dispatcher != "deepep-nl":
        logger.warning("infer.moe.prefill_memory_tolerance has no effect without deepep-nl")
    if infer.node_rank >= infer.num_nodes:
        raise ChituError(f"infer.node_rank must be below infer.num_nodes, {infer.num_nodes}")
    if (infer.num_nodes > 1) != bool(infer.rendezvous):
        raise ChituError("infer.rendezvous=HOST:PORT and infer.num_nodes above 1 need each other")
    if infer.rendezvous:
        parse_rendezvous(infer.rendezvous)


def _check_support(config: Config) -> None:
    current, defaults = settings(config), settings(Config())
    for (key, value), (hardware, instead) in FOREIGN.items():
        if current[key].value == value:
            raise ChituError(
                f"{key}={spell(value)} needs {hardware}, which chitu does not run on; "
                f"use {key}={instead}"
            )
    for key, (_, value) in current.items():
        if value == defaults[key].value:
            continue
        setting = f"{key}={spell(value)}"
        for pattern, size in NEEDS_RANKS.items():
            if fnmatchcase(key, pattern) and current[size].value == 1:
                logger.warning("%s has no effect while %s is 1", setting, size)
        if key.startswith("debug.trace_") and not config.debug.trace_dir:
            logger.warning("%s has no effect without a folder in debug.trace_dir", setting)


def _set(section: Section, key: str, value: Any) -> Section:
    name, _, rest = key.partition(".")
    return replace(section, **{name: _set(getattr(section, name), rest, value) if rest else value})


def spell(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
