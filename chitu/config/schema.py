"""The type, range and default of every setting. serve_config.yaml says what each one means."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from chitu.errors import ChituError

Auto = Literal["auto"]
DType = Literal["bfloat16", "float16", "float32"]
Attention = Literal["auto", "ref", "triton", "flash_infer", "flash_attn", "flash_mla", "npu"]
Quant = Literal["int8", "int4", "fp8", "mxfp4"]
Balancing = Literal[
    "power_of_two_choices", "round_robin", "shortest_queue", "random", "cache_aware"
]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Count = Annotated[int, Meta(ge=1)]
Index = Annotated[int, Meta(ge=0)]
CountOrUnset = Annotated[int, Meta(ge=-1)]  # -1 is unset
Port = Annotated[int, Meta(ge=0, le=65535)]
Positive = Annotated[float, Meta(gt=0)]
NonNegative = Annotated[float, Meta(ge=0)]

_HOST = r"^([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?$"  # and perhaps a port

JUMP = 8  # tokens forced by a grammar that one step takes
_AUTO_MTP_DRAFTS = 3  # the layer is trained for one, and each further one is right less often
OPEN_LORA_SLOTS, OPEN_LORA_RANK = 4, 64  # for adapters that are not known at start-up
MASKED_KEY = "<hidden>"  # in place of an API key, wherever a config is shown


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str = ""  # composing sets an empty name to the location
    type: str | None = None  # the family; None takes config.json's model_type
    task: Literal["auto", "generate", "embed", "score"] = "auto"
    source: str | None = None
    ckpt_dir: str | None = None
    draft: str | None = None
    load_format: Literal["auto", "safetensors", "bin"] = "auto"
    tokenizer_path: str | None = None
    tokenizer_mode: Literal["auto", "slow", "none"] = "auto"
    trust_remote_code: bool = False
    chat_template: str | None = None
    control_tokens_in_messages: bool = False
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    architecture: dict[str, Any] = field(default_factory=dict)  # in config.json's own keys

    @property
    def location(self) -> str:
        """The checkpoint's folder, Hub id or GGUF file."""
        return self.ckpt_dir or self.source or ""


@dataclass(frozen=True, kw_only=True)
class ApiKey:
    key: str = field(repr=False)
    priority: int = 1
    admin: bool = False


@dataclass(frozen=True, kw_only=True)
class ListedModel:
    model: str
    name: str | None = None
    settings: tuple[str, ...] = ()  # each key=value, as on the command line


@dataclass(frozen=True, kw_only=True)
class ServeConfig:
    host: str = "127.0.0.1"
    port: Port = 21002
    api_keys: tuple[ApiKey, ...] = ()
    validate_api_key: Auto | bool = "auto"
    served_model_name: str | None = None
    models: tuple[ListedModel, ...] = ()
    lora_modules: dict[str, str] = field(default_factory=dict)
    lora_dir: str | None = None
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    max_body_bytes: Count = 16 * 2**20
    max_image_bytes: Count = 20 * 2**20
    max_image_pixels: Count = 50_000_000
    image_hosts: tuple[Annotated[str, Meta(pattern=_HOST)], ...] = ()
    image_timeout: Positive = 10.0
    client_timeout: Positive = 30.0
    max_queue: Index = 4096
    drain_timeout: NonNegative = 30.0
    stream_interval: Count = 1
    tokenizer_workers: Count = 2
    storage_dir: str = "~/.local/share/chitu"
    response_store_bytes: Index = 128 * 2**20
    log_level: LogLevel = "info"
    log_level_http: LogLevel = "warning"
    log_requests: bool = False

    @property
    def requires_key(self) -> bool:
        return bool(self.api_keys) if self.validate_api_key == "auto" else self.validate_api_key


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    prefill_memory_tolerance: Annotated[float, Meta(ge=1)] = 2.0
    prefill_token_dispatcher: Literal["auto", "tp", "allgather", "deepep-nl"] = "auto"
    decode_token_dispatcher: Literal["auto", "tp", "allgather", "deepep-ll"] = "auto"
    two_batch_overlap: bool = False


@dataclass(frozen=True, kw_only=True)
class InferConfig:
    max_reqs: Auto | Count = "auto"
    max_seq_len: Auto | Annotated[int, Meta(ge=2)] = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None

    device: Literal["auto", "cpu", "cuda"] = "auto"
    device_ids: tuple[Index, ...] | None = None
    num_threads: Auto | Count = "auto"
    load_threads: Count = 4
    bind_process_to_cpu: Literal["auto", "none", "one_numa_per_rank", "numa_near_device"] = "auto"
    bind_thread_to_cpu: Literal["physical_core", "logical_core", "none"] = "physical_core"
    cpu_experts: Literal["all"] | Index = 0

    cache_type: Literal["paged", "skew"] = "paged"
    page_size: Auto | Count = "auto"
    prefix_cache: bool = True
    prefix_cache_dir: str | None = None
    prefix_cache_gib: Positive = 20.0
    kv_cache_dtype: Literal["auto", "fp8_e4m3"] = "auto"
    memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.98
    static_memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    window_cache_ratio: Annotated[float, Meta(gt=0, le=1)] = 1.0
    num_blocks: CountOrUnset = -1
    max_total_tokens: Count | None = None

    prefill_chunk_size: Auto | Count | None = "auto"
    schedule_overlap: Auto | bool = "auto"
    use_cuda_graph: Auto | bool = "auto"
    cuda_graph_bs: Annotated[str, Meta(pattern=r"^(auto|\d{1,6}-\d{1,6})$")] | tuple[Count, ...] = (
        "auto"
    )
    cuda_graph_tokens: Auto | tuple[Count, ...] = "auto"
    full_warmup: Auto | bool = "auto"
    watchdog_timeout: Positive = 300.0
    mtp_size: Auto | Count = "auto"
    drafter: Literal["auto", "mtp", "model", "self", "ngram"] = "auto"
    draft_model: str | None = None
    mtp_path: str | None = None
    jump_forward: bool = True
    max_images: Index = 64
    max_image_tokens: Count = 2048
    max_loras: Auto | Index = "auto"
    max_lora_rank: Auto | Annotated[int, Meta(ge=1, le=1024)] = "auto"

    attn_type: Attention = "auto"
    flashinfer_attention: bool = True
    flashinfer_experts: bool = False
    flashinfer_sampling: Auto | bool = "auto"
    batch_invariant: bool = False
    torch_compile: bool = False
    compile_cache: bool = True
    op_impl: Literal["torch", "muxi_custom_kernel"] = "torch"
    mla_absorb: Literal["auto", "none", "absorb-without-precomp", "absorb"] = "auto"
    raise_lower_bit_float_to: Literal["float8_e4m3fn", "bfloat16", "float16"] = "float8_e4m3fn"
    compress_weights: bool = True
    fuse_shared_experts: bool = False
    npu_fusion_fp4: bool = False

    tp_size: Count = 1
    pp_size: Count = 1
    dp_size: Count = 1
    ep_size: Count = 1
    pp_layer_partition: tuple[Count, ...] | None = None
    replicate_dense_mlp: bool = False
    dp_local_head: bool = False
    moe: MoeConfig = MoeConfig()

    num_nodes: Count = 1
    node_rank: Index = 0
    rendezvous: str | None = None
    rendezvous_timeout: Positive = 600.0
    p2p_check: bool = False
    symmetric_memory: bool = False

    # Legacy keys. Composing maps them to their successors, so nothing else reads them.
    do_load: bool = True
    soft_fp8: bool = False

    @property
    def fixed_seed(self) -> int:
        """For what every rank and every run must draw alike, such as random weights."""
        return self.seed or 0

    @property
    def lora_slots(self) -> int:
        """A front end that has adapters replaces `auto` by what they need, here and below."""
        return 0 if self.max_loras == "auto" else self.max_loras

    @property
    def lora_rank(self) -> int:
        return 16 if self.max_lora_rank == "auto" else self.max_lora_rank

    @property
    def mla_mode(self) -> str:
        return "absorb-without-precomp" if self.mla_absorb == "auto" else self.mla_absorb

    def longest(self, context: int) -> int:
        """The longest request for a model of this context length, if memory allows."""
        return context if self.max_seq_len == "auto" else min(self.max_seq_len, context)

    def page_tokens(self, snapshots: bool) -> int:
        """Pages are larger for a model that keeps a snapshot of recurrent state with each."""
        return (256 if snapshots else 16) if self.page_size == "auto" else self.page_size

    @property
    def max_drafts(self) -> int:
        """That the drafter gives a request in one step."""
        if self.mtp_size == "auto":
            return _AUTO_MTP_DRAFTS if self.drafter == "mtp" else JUMP
        return self.mtp_size - 1

    @property
    def rewind(self) -> int:
        """A step's last rows that may yet be rejected, at most."""
        return max(self.max_drafts, JUMP)

    @property
    def uses_mtp(self) -> bool:
        """Until the drafter is chosen, a number of drafts also asks for the MTP layer."""
        asked = self.drafter == "mtp" or (self.drafter == "auto" and self.mtp_size != "auto")
        return asked and self.max_drafts > 0

    @property
    def has_gpu_ops(self) -> bool:
        """On a GPU, or in Triton's interpreter."""
        return self.device == "cuda" or self.attn_type == "triton"

    def experts_on_cpu(self, layer: int) -> bool:
        """Whether a GPU rank leaves this layer's routed experts to the CPU."""
        return self.has_gpu_ops and (self.cpu_experts == "all" or layer < self.cpu_experts)

    @property
    def total_slots(self) -> int:
        """Requests that run at once, at most."""
        if self.max_reqs != "auto":
            return self.max_reqs
        return max(256 if self.device == "cuda" and not self.cpu_experts else 32, self.dp_size)

    @property
    def slots(self) -> int:
        """The same for one data-parallel rank."""
        return -(-self.total_slots // self.dp_size)

    @property
    def chunk(self) -> int | None:
        """Prompt tokens that a data-parallel rank computes in a step, at most."""
        if self.prefill_chunk_size == "auto":  # more gains no throughput
            if self.device != "cuda":
                return 512
            return 2048 if self.cpu_experts else max(8192 // self.dp_size, 2048)
        return self.prefill_chunk_size and max(self.prefill_chunk_size // self.dp_size, 1)

    @property
    def graph_batches(self) -> Sequence[int]:
        """The numbers of decoding requests that a GPU's graphs are asked for."""
        if not isinstance(self.cuda_graph_bs, str):
            return self.cuda_graph_bs
        if self.cuda_graph_bs == "auto":
            most = min(self.slots, 512)
            return [n for n in (1, 2, 4, *range(8, 64, 8), *range(64, most, 32)) if n < most] + [
                most
            ]
        first, last = map(int, self.cuda_graph_bs.split("-"))
        return range(first, last + 1)

    @property
    def graph_tokens(self) -> Sequence[int]:
        """The sizes of the steps with prompt tokens that a GPU's graphs are asked for."""
        if self.cuda_graph_tokens != "auto":
            return self.cuda_graph_tokens
        gains = self.device == "cuda" and not self.cpu_experts and self.can_capture_prompts
        return (32, *range(64, 513, 64)) if gains else ()

    @property
    def can_capture_prompts(self) -> bool:
        """Data-parallel ranks would have to agree on a graph, and deepep-nl reads sizes."""
        return self.dp_size == 1 and self.moe.prefill_token_dispatcher != "deepep-nl"


@dataclass(frozen=True, kw_only=True)
class PipelineConfig:
    pp_micro_batch_size_prefill: Literal["auto", "max"] | Count = "auto"
    pp_micro_batch_size_decode: Literal["auto", "max"] | Count = "auto"

    # Legacy keys.
    prefill_num_tasks_divided_by_pp: bool = True
    prefill_num_tasks: Count | None = None
    enforce_decode_num_tasks_max: bool = True
    decode_num_tasks: Count | None = None


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    type: str = "request_preset,prefill_first"
    conservativeness: NonNegative = 0.3
    max_wait: Positive = 30.0
    dp_balance: Literal["shortest_queue", "round_robin"] = "shortest_queue"
    prefill_delay: Index = 0
    pp_config: PipelineConfig = PipelineConfig()


@dataclass(frozen=True, kw_only=True)
class Address:
    host: str
    port: Port


@dataclass(frozen=True, kw_only=True)
class PrefillWorker(Address):
    max_batch_size: Count = 32
    max_total_tokens: Count = 8192
    batching_strategy: Literal["varlen"] = "varlen"


@dataclass(frozen=True, kw_only=True)
class DecodeWorker(Address):
    scheduling_strategy: Literal["immediate"] = "immediate"


@dataclass(frozen=True, kw_only=True)
class DisaggregationConfig:
    enabled: bool = False
    log_verbose: bool = False
    transport: Literal["zmq", "mooncake"] = "zmq"
    mooncake_protocol: Literal["rdma", "tcp"] = "rdma"
    mooncake_devices: str | None = None
    mooncake_gpu_fraction: Annotated[float, Meta(ge=0, le=0.5)] = 0.05


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    is_router: bool = False
    host: str = "127.0.0.1"
    port: Port = 21003
    stats_port: Port = 29600
    token_port: Port = 29700
    load_balancer_algorithm: Balancing = "power_of_two_choices"
    decode_algorithm: Balancing | None = None
    patience: NonNegative = 60.0
    dp_addresses: tuple[Address, ...] = ()
    pd_disaggregation: DisaggregationConfig = DisaggregationConfig()
    prefill_schedulers: tuple[PrefillWorker, ...] = ()
    decode_schedulers: tuple[DecodeWorker, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    enabled: bool = False
    scheduler_base_host: str = "127.0.0.1"
    scheduler_base_port: Port = 29610
    dp_size: Count = 1
    dp_id: Index = 0
    tp_size: Count = 1
    pp_size: Count = 1
    key_file: str = "~/.config/chitu/cluster.key"
    timeout: Positive = 10.0
    router: RouterConfig = RouterConfig()

    @property
    def in_cluster(self) -> bool:
        """Whether this is a router or one of its workers."""
        return self.enabled or self.router.is_router

    @property
    def disaggregates(self) -> bool:
        """Whether this is a prefill or decode worker."""
        return self.enabled and self.router.pd_disaggregation.enabled


@dataclass(frozen=True, kw_only=True)
class MetricsConfig:
    log_interval: Positive = 10.0
    log_steps: Count | None = None
    log_phases: bool = False
    prometheus_listening_port: Port | None = None
    prometheus_config_file: str = "prometheus.yml"
    prometheus_data_dir: str = "prometheus_data"
    prometheus_scrape_interval: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class DebugConfig:
    skip_model_load: bool = False
    force_moe_balance: bool = False
    miniature: bool = False
    trace_dir: str | None = None
    trace_mib: Annotated[float, Meta(ge=0.01, le=2**20)] = 100.0
    trace_kernels: bool = True


@dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    num_reqs_list: tuple[Count, ...] = (1,)
    input_len: Count = 128
    output_len: Count = 128
    stop_with_eos: bool = False
    iters: Count = 3
    dataset: Literal["random", "sharegpt"] = "random"
    dataset_path: str | None = None
    debug_print: bool = False


@dataclass(frozen=True, kw_only=True)
class RequestConfig:
    prompt_tokens_len: CountOrUnset = -1
    max_new_tokens: Count = 128
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    save_path: str | None = None
    compare_path: str | None = None
    tolerance: Auto | NonNegative = "auto"


@dataclass(frozen=True, kw_only=True)
class Config:
    models: ModelConfig = field(default_factory=ModelConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    infer: InferConfig = InferConfig()
    scheduler: SchedulerConfig = SchedulerConfig()
    dp_config: ReplicaConfig = ReplicaConfig()
    metrics: MetricsConfig = MetricsConfig()
    debug: DebugConfig = DebugConfig()
    benchmark: BenchmarkConfig = BenchmarkConfig()
    request: RequestConfig = RequestConfig()

    float_16bit_variant: Literal["bfloat16", "float16"] = "bfloat16"
    dtype: DType | None = None
    use_float32_rotary: bool = False
    keep_dtype_in_checkpoint: bool = False
    quant: Quant | None = None
    skip_preprocess: bool = False

    @property
    def served_name(self) -> str:
        return self.serve.served_model_name or self.models.name

    @property
    def precision(self) -> DType:
        """The number format of weights, activations and the cache."""
        return self.dtype or self.float_16bit_variant


class Setting(NamedTuple):
    type: Any
    value: Any


def settings(config: Config) -> dict[str, Setting]:
    """Every leaf of the tree. A list is one leaf."""
    return dict(_leaves(config, ""))


def _leaves(section: Any, prefix: str) -> Iterator[tuple[str, Setting]]:
    for leaf in fields(section):
        value = getattr(section, leaf.name)
        if is_dataclass(value):
            yield from _leaves(value, f"{prefix}{leaf.name}.")
        else:
            yield prefix + leaf.name, Setting(leaf.type, value)


def keys_ending_in(name: str) -> list[str]:
    return [key for key in settings(Config()) if f".{key}".endswith(f".{name}")]


class UnknownSettingError(ChituError):
    """The key may be in the wrong section, or be misspelt."""

    def __init__(self, key: str, siblings: Iterable[str] = (), guess: str = "") -> None:
        self.key = key
        moved = keys_ending_in(key.rpartition(".")[2])
        guess = guess or " or ".join(moved or closest(key, [*siblings, *settings(Config())]))
        hint = f"did you mean {guess}?" if guess else "`--cfg job` lists the settings"
        super().__init__(f"there is no setting {key}; {hint}")


def closest(name: str, known: Iterable[str]) -> list[str]:
    """The known name that is most like this one, if any is."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    return [by_lower[match] for match in get_close_matches(name.lower(), by_lower, n=1)]
