# Recipes of our own, with every kind of line, field and branch.
DeepSeek-R1:
  base_flags: >-
    --kv-cache-dtype fp8_e4m3 --attention-backend aiter --disaggregation-transfer-backend mori
    --load-balance-method shortest_queue --stream-interval 2 --log-level=info
  ep_flags: "--moe-a2a-backend mori --ep-dispatch-algorithm fake --stream-interval 3"
  mtp_flags: "--speculative-algorithm NEXTN --speculative-eagle-topk 1 --stream-interval 4"
  dp_flags: "--enable-dp-attention --enable-dp-lm-head --stream-interval 5"
  prefill:
    mem_fraction_static: 0.7
    disable_radix_cache: true
    dp:
      max_running_requests: 40
      chunked_prefill_size: "MORI_MAX_DISPATCH_TOKENS_PREFILL * PREFILL_TP_SIZE"
      context_length: 7000
      cuda_graph_bs: "1 2 5"
    no_dp:
      max_running_requests: 41
  decode:
    prefill_round_robin_balance: true
    dp:
      max_running_requests: 50
      chunked_prefill_size: "$(( (MORI_MAX_DISPATCH_TOKENS_DECODE + 1) * $DECODE_TP_SIZE / 3 ))"
      cuda_graph_bs_range: "1-48"
    ep_only:
      max_running_requests: 51
    no_dp:
      max_running_requests: 52

Custom-DI:
  base_flags: "--model-loader-extra-config '{\\\"enable_multithread_load\\\": true, \\\"num_threads\\\": 6}'"
  decode:
    no_dp:
      max_running_requests: 60

Custom-AgentX:
  decode:
    no_dp:
      max_running_requests: 61
