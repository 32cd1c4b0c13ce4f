name: DeepSeek-V4-Pro
source: deepseek-ai/DeepSeek-V4-Pro
tool_call_parser: deepseekv4
reasoning_parser: deepseek-v4
architecture:
  model_type: deepseek_v4
  eos_token_id: 1
  expert_dtype: fp4
  hc_eps: 1.0e-06
  hc_mult: 4
  hc_sinkhorn_iters: 20
  head_dim: 512
  hidden_act: silu
  hidden_size: 7168
  index_head_dim: 128
  index_n_heads: 64
  index_topk: 1024
  max_position_embeddings: 1048576
  moe_intermediate_size: 3072
  n_routed_experts: 384
  n_shared_experts: 1
  norm_topk_prob: true
  num_attention_heads: 128
  num_experts_per_tok: 6
  num_hidden_layers: 61
  num_hash_layers: 3
  num_key_value_heads: 1
  num_nextn_predict_layers: 1
  o_groups: 16
  o_lora_rank: 1024
  q_lora_rank: 1536
  qk_rope_head_dim: 64
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
  rms_norm_eps: 1.0e-06
  rope_scaling: {beta_fast: 32, beta_slow: 1, factor: 16, original_max_position_embeddings: 65536,
    type: yarn}
  rope_theta: 10000
  routed_scaling_factor: 2.5
  sliding_window: 128
  swiglu_limit: 10.0
  tie_word_embeddings: false
  torch_dtype: bfloat16
  vocab_size: 129280
  compress_rope_theta: 160000
  compress_ratios: [128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
    4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
