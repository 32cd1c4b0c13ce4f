# Every setting, at its default. Change one on the command line, as in `infer.max_reqs=64`, or in a
# file of your own: see docs/configuration.md, which also lists the settings that are refused.

defaults:
  # A preset from models/. Choose another with `models=NAME`; models/auto.yaml explains their keys.
  - models: Qwen2-7B-Instruct
  - benchmark: default
  - request: default
  - _self_

serve:
  # Where the HTTP server listens. 0.0.0.0 opens it to other machines.
  host: 127.0.0.1
  port: 21002
  # Keys that clients may send, as in [{key: secret, priority: 5}]. A higher priority is scheduled
  # sooner, and the default is 1. Each key has files, batches and cached prompts of its own.
  # Only a key with `admin: true` may load and unload adapters.
  api_keys: []
  # Whether a request that carries none of those keys is turned away. `auto` is true if there are any.
  validate_api_key: auto
  # What replies and /v1/models call the model. null takes models.name.
  served_model_name: null
  # Several models, each with an engine of its own, as in [{model: Qwen3-8B, name: chat, settings:
  # [infer.max_reqs=8]}, {model: ./embedder}]. See docs/operations.md.
  models: []
  # LoRA adapters, as in {sql: ./sql-adapter}, which a request chooses by its `model`. See docs/lora.md.
  lora_modules: {}
  # A folder from which /v1/load_lora_adapter may load more. null turns that route off.
  lora_dir: null
  # PEM files that turn on TLS. The key may be inside the certificate's file.
  ssl_certfile: null
  ssl_keyfile: null
  # Web origins whose pages may call the API, as in [https://app.example.com]; [*] allows all.
  cors_origins: []
  # More names that a request's Host header may have, as in [llm.example.com]; [*] allows all.
  # docs/operations.md says when it is checked.
  allowed_hosts: []
  # A larger request body gets a 413. Uploaded files have a limit of their own.
  max_body_bytes: 16777216
  # An image's file may have this many bytes, and its picture this many pixels.
  max_image_bytes: 20971520
  max_image_pixels: 50000000
  # Image URLs are fetched only from these hosts, each a name or name:port, and within this many seconds.
  image_hosts: []
  image_timeout: 10.0
  # Seconds for which a client may stall, in sending its request or in reading the reply.
  client_timeout: 30.0
  # Choices that may wait beyond the infer.max_reqs that run. Further requests get a 429.
  max_queue: 4096
  # Seconds that running requests get to finish after SIGTERM.
  drain_timeout: 30.0
  # Tokens in each streamed chunk. More costs the server less, and looks less smooth.
  stream_interval: 1
  # Threads that render and tokenize prompts.
  tokenizer_workers: 2
  # Where /v1/files and /v1/batches keep their data. It is made when first needed.
  storage_dir: ~/.local/share/chitu
  # Memory for the responses that /v1/responses stores, shared fairly among the keys. 0 stores none.
  response_store_bytes: 134217728
  # debug, info, warning, error or critical: for chitu's own log, and for the HTTP server's, which
  # at info has a line for every request.
  log_level: info
  log_level_http: warning
  # Log each generation's id, sizes, times and ending.
  log_requests: false

infer:
  # Requests that run at once, over all data-parallel ranks. The rest wait. `auto` is 256 on a GPU,
  # and 32 on CPU or with cpu_experts.
  max_reqs: auto
  # Prompt plus output tokens of one request. `auto` is the model's own context, as far as memory
  # allows, and those two also cap a number.
  max_seq_len: auto
  # Seeds the sampling of requests that bring no seed, and random weights. With null, each start
  # samples differently, and random weights are those of 0.
  seed: null

  # --- Hardware

  # cpu, cuda (which is also ROCm), or auto: a GPU if torch sees one. See docs/gpu.md.
  device: auto
  # The device for each rank, as in [2, 3]. null counts up from 0 on each node. On CPU, a node has a
  # device for each of its ranks: an equal share of its cores.
  device_ids: null
  # Threads that compute on CPU. `auto` takes what CPU affinity and the cgroup's quota allow.
  num_threads: auto
  # Threads that read the checkpoint.
  load_threads: 4
  # The NUMA node that a rank stays on: auto, none, one_numa_per_rank (suits CPU ranks) or
  # numa_near_device (suits GPU ranks).
  bind_process_to_cpu: auto
  # What each compute thread is pinned to: physical_core, logical_core or none.
  bind_thread_to_cpu: physical_core
  # On a GPU, keep the routed experts of the first so many layers, or of `all`, in host memory, and
  # compute them on the CPU.
  cpu_experts: 0

  # --- KV cache

  # `paged` hands out pages as a request grows. `skew` gives each request one contiguous run.
  cache_type: paged
  # Tokens in a page. `auto` is 16, or 256 where each page has a snapshot (Qwen3.5, DeepSeek-V4).
  page_size: auto
  # Keep computed pages, so that a prompt that starts like an earlier one skips that part.
  prefix_cache: true
  # Keep those pages in this folder too, so that they outlast a restart. They are traces of prompts.
  prefix_cache_dir: null
  # The most that they take there. The least recently used are removed.
  prefix_cache_gib: 20.0
  # `auto` stores keys and values in the model's precision, `fp8_e4m3` in 8 bits.
  kv_cache_dtype: auto
  # The share of usable memory for weights, activations and cache together. The cache gets what is
  # left: on a GPU after the largest step is measured, and on CPU no more than max_reqs ×
  # max_seq_len tokens.
  memory_utilization: 0.98
  # A further limit, on weights and cache alone.
  static_memory_fraction: null
  # The tokens that a sliding-window layer's cache holds, as a share of a full layer's.
  # 1 leaves that to chitu.
  window_cache_ratio: 1.0
  # Or fix the cache's size with one of these: in pages (-1 is unset), or in tokens.
  num_blocks: -1
  max_total_tokens: null

  # --- Steps

  # Prompt tokens in one step, over all data-parallel ranks. More reads prompts faster; fewer
  # shortens the pauses in other users' streams. A number, `auto`, or null never to split a prompt.
  prefill_chunk_size: auto
  # Plan the next step while this one computes: true, false, or auto, which is true on a GPU.
  schedule_overlap: auto
  # Record a step's kernel calls and replay them without Python, as a CUDA graph on a GPU and in
  # C++ on CPU: auto, true or false.
  use_cuda_graph: auto
  # The numbers of decoding requests on a rank that get a CUDA graph: auto, a list as in [1, 2, 4],
  # or a range as in 1-128. A step is padded to the next one up.
  cuda_graph_bs: auto
  # The same for steps with prompt tokens, by their tokens: auto, or a list, which may be empty.
  cuda_graph_tokens: auto
  # Exercise the model before serving, for a slower start and a faster first request: true, false,
  # or auto, which is true on a GPU.
  full_warmup: auto
  # Seconds that one step may take before the engine is given up as stuck.
  watchdog_timeout: 300.0
  # Tokens that a request may gain in a step: one from the model and the rest drafted. 1 drafts none.
  # `auto` drafts at each step as far as it pays, and a number drafts that far whatever the load.
  mtp_size: auto
  # What drafts. `mtp` is the model's multi-token prediction layer, `model` a small model, `self` a
  # 4-bit copy of the model, and `ngram` a search for repeats. `auto` takes the first that suits.
  drafter: auto
  # For `model`: a preset, folder, Hub id or GGUF model that has the same tokenizer.
  draft_model: null
  # A folder, Hub id or GGUF file with the MTP layer, in place of the checkpoint's own.
  mtp_path: null
  # In structured output, compute the tokens that the grammar forces together, in one step.
  jump_forward: true
  # Images in one request, at most. With 0, a model's vision tower is not loaded.
  max_images: 64
  # Qwen's towers take any size of image. A larger one is scaled down to this many tokens.
  max_image_tokens: 2048
  # LoRA adapters that can run at once, and their highest rank. `auto` goes by the adapters that are named.
  max_loras: auto
  max_lora_rank: auto

  # --- Kernels

  # `auto` takes the fastest attention at hand and `ref` the plain torch one. GPUs also have triton,
  # flash_infer and flash_mla. flash_attn is taken as auto.
  attn_type: auto
  # false has attn_type=auto pass over FlashInfer.
  flashinfer_attention: true
  # On an sm_90 GPU, FlashInfer computes the FP8 experts of large steps.
  flashinfer_experts: false
  # On a GPU, FlashInfer applies top-k and top-p: true, false, or auto, which takes chitu's kernel.
  flashinfer_sampling: auto
  # On a GPU, give a request the same logits whatever shares its steps, at a cost in speed. A CPU
  # always does.
  batch_invariant: false
  # On a GPU, torch.compile makes the norm and activation kernels, in place of chitu's.
  torch_compile: false
  # false keeps no compiled GPU kernels on disk once the server ends.
  compile_cache: true
  # How latent attention (MLA) treats its up-projections. `none` expands and caches keys and values,
  # which is the least arithmetic. `absorb-without-precomp`, which `auto` means, applies them to
  # queries and outputs, so that only latents are cached. `absorb` also folds them into the
  # neighbouring weights at load.
  mla_absorb: auto
  # The format that 8- and 4-bit floats are widened to for arithmetic: float8_e4m3fn, or bfloat16 or
  # float16 on hardware without FP8.
  raise_lower_bit_float_to: float8_e4m3fn
  # On CPU, hold bfloat16 weights in 12 bits. No result changes, and one user is answered faster.
  compress_weights: true
  # Run an MoE model's shared experts in the same kernel call as its routed ones.
  fuse_shared_experts: false
  # These two select kernels for MetaX and Ascend hardware, and take no other value here.
  op_impl: torch
  npu_fusion_fp4: false

  # --- Parallelism. A job has tp_size × dp_size × pp_size ranks.

  # Ranks that split each weight matrix.
  tp_size: 1
  # Pipeline stages that split the layers.
  pp_size: 1
  # Ranks that attend to different requests, in lock step.
  dp_size: 1
  # Groups that split an MoE model's experts. They are made of the ranks above, and add none.
  ep_size: 1
  # Layers in each pipeline stage, as in [14, 18]. null balances them.
  pp_layer_partition: null
  # Every rank holds an MoE model's dense MLPs whole. Otherwise a stage's ranks all split them.
  replicate_dense_mlp: false
  # Only tensor-parallel ranks split the output head, so data-parallel ones need no exchange for it.
  dp_local_head: false
  moe:
    # Room for uneven routing under `deepep-nl`: a rank takes at most this many times its even share
    # of a chunk at once, and the rest in further rounds.
    prefill_memory_tolerance: 2.0
    # How tokens reach their experts, in steps with and without prompt tokens. Both take auto, `tp`
    # (tokens stay, results are summed) and `allgather` (every rank sees every token). All-to-all is
    # `deepep-nl` for prefill and `deepep-ll` for decode.
    prefill_token_dispatcher: auto
    decode_token_dispatcher: auto
    # Cut a step's tokens in two in each MoE layer, so that one half travels while the other computes.
    two_batch_overlap: false

  # --- Several nodes. Under torchrun, leave the first three alone.

  # The nodes that share the ranks equally, and which of them this is. Node 0 serves HTTP.
  num_nodes: 1
  node_rank: 0
  # HOST:PORT on node 0, where the ranks meet. Anyone who reaches the nodes can join: see
  # docs/parallelism.md.
  rendezvous: null
  # Seconds to wait for every rank.
  rendezvous_timeout: 600.0
  # Send test data over every link between ranks before loading.
  p2p_check: false
  # On GPUs with NVLink, sum a TP group's smaller steps with torch's kernels in place of NCCL's.
  symmetric_memory: false

  # --- Legacy

  # false means debug.skip_model_load=true.
  do_load: true
  # true means infer.raise_lower_bit_float_to=bfloat16.
  soft_fp8: false

scheduler:
  # Policies that order waiting requests, with commas between; each breaks the ties of the one before.
  #   fcfs            the oldest first
  #   request_preset  the highest priority first
  #   prefill_first   unfinished prompts first
  #   stride          the greatest priority × time since its last turn first
  #   deadline        the earliest of arrival + 1 ms per prompt and output token first
  #   prefix_align    prompts of like length together
  #   lpm             the longest cached prefix first
  #   dfs-weight      depth first through the prefix cache, the busiest branch first
  #   random          any order
  type: request_preset,prefill_first
  # The share of a request's next 4,096 output tokens that is reserved when it is admitted. Higher
  # means fewer preemptions, and fewer requests at once. 1 reserves all of its max_tokens.
  conservativeness: 0.3
  # Seconds after which a request that has been passed over goes first, whatever the policy.
  max_wait: 30.0
  # The data-parallel rank that gets a new request: shortest_queue or round_robin.
  dp_balance: shortest_queue
  # Steps that a new prompt may be held back, so that data-parallel ranks read prompts together.
  prefill_delay: 0
  pp_config:
    # Requests in one pipeline micro-batch: at most this number, and at most an even share of those
    # that a data-parallel rank runs. `max` and `auto` set only the second limit.
    pp_micro_batch_size_prefill: auto
    pp_micro_batch_size_decode: auto
    # Legacy. When a switch is false, the number after it becomes that micro-batch size.
    prefill_num_tasks_divided_by_pp: true
    prefill_num_tasks: null
    enforce_decode_num_tasks_max: true
    decode_num_tasks: null

# Workers behind a router: see docs/clusters.md. Unlike infer.dp_size's ranks, they don't step together.
dp_config:
  # true makes this process a worker, which listens for its router at scheduler_base_host, on port
  # scheduler_base_port + dp_id.
  enabled: false
  scheduler_base_host: 127.0.0.1
  scheduler_base_port: 29610
  # How many replicas the router takes from dp_addresses, and which one a worker is.
  dp_size: 1
  dp_id: 0
  # The layout of a worker: other names for infer.tp_size and infer.pp_size.
  tp_size: 1
  pp_size: 1
  # The secret that a router and its workers share, unless CHITU_CLUSTER_KEY is set. It is made when
  # first needed.
  key_file: ~/.config/chitu/cluster.key
  # Seconds of silence after which a router, a worker or a transfer is given up.
  timeout: 10.0
  router:
    # true makes this process the router, which serves HTTP at this host and port; or at serve.port,
    # if that is given.
    is_router: false
    host: 127.0.0.1
    port: 21003
    # Where workers send their load reports, and their tokens. 0 is any free port.
    stats_port: 29600
    token_port: 29700
    # How a worker is chosen.
    #   power_of_two_choices  the less busy of two drawn at random
    #   round_robin           each in turn
    #   shortest_queue        the least busy
    #   random                any
    #   cache_aware           the one that was sent the longest prefix, unless it is far busier
    load_balancer_algorithm: power_of_two_choices
    # The same for decode workers. null takes the one above.
    decode_algorithm: null
    # Seconds that a request under way waits for a worker, when all that could take it are gone.
    patience: 60.0
    # The replicas, each {host, port}, in order of dp_id.
    dp_addresses: []
    pd_disaggregation:
      # true reads prompts on one set of workers and generates on another. Set it on them too.
      enabled: false
      # Log every KV transfer between them.
      log_verbose: false
      # What carries the cache: zmq, which needs no set-up, or mooncake, which is not authenticated.
      transport: zmq
      # Mooncake's protocol, rdma or tcp, and its devices, as in mlx5_0,mlx5_1. null finds them.
      mooncake_protocol: rdma
      mooncake_devices: null
      # The share of a GPU's memory, after the weights, that Mooncake reads and writes directly.
      # Transfers that don't fit in it go through host memory, as all do at 0.
      mooncake_gpu_fraction: 0.05
    # Prefill workers, each {host, port}, with caps on the prompts that it has at once in
    # max_batch_size (32) and max_total_tokens (8192). Their batching_strategy is always `varlen`.
    prefill_schedulers: []
    # Decode workers, each {host, port}. Their scheduling_strategy is always `immediate`.
    decode_schedulers: []

metrics:
  # Seconds of work between log lines about throughput, the queue and the cache; or a number of steps.
  log_interval: 10.0
  log_steps: null
  # Add to that line how long each phase of a step takes.
  log_phases: false
  # A port starts a Prometheus server there that scrapes chitu. GET /metrics works without one.
  prometheus_listening_port: null
  # That server's config file, its storage folder, and the seconds between its scrapes.
  prometheus_config_file: prometheus.yml
  prometheus_data_dir: prometheus_data
  prometheus_scrape_interval: 1.0

# For measuring and testing. Each of the first three makes the generated text meaningless.
debug:
  # Use random weights in place of the checkpoint's.
  skip_model_load: false
  # Spread tokens evenly over the experts, whatever the router says.
  force_moe_balance: false
  # Run the preset's architecture at toy size, with random weights and a byte tokenizer.
  miniature: false
  # A folder where each rank writes a trace of its steps, to open in Perfetto. null traces nothing.
  trace_dir: null
  # A rank's trace ends when its file has this many MiB.
  trace_mib: 100.0
  # Give each kernel a span too. On a GPU every step then waits for its kernels.
  trace_kernels: true

# The number format of weights and activations. bfloat16 has more range; float16 has more precision,
# but overflows in some models.
float_16bit_variant: bfloat16
# Overrides float_16bit_variant, and also takes float32.
dtype: null
# Keep rotary position tables in float32, which helps at long contexts.
use_float32_rotary: false
# When the checkpoint's number format differs from the one above, true keeps it and false converts it.
keep_dtype_in_checkpoint: false
# Quantise float weights as they load: int8, int4, fp8 or mxfp4.
quant: null
# Load files that were sharded, fused and quantised beforehand, one for each rank.
skip_preprocess: false
