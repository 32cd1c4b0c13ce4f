name: Kimi-K2-Instruct
source: moonshotai/Kimi-K2-Instruct
architecture:
  model_type: kimi_k2
  eos_token_id: 163585
  first_k_dense_replace: 1
  hidden_size: 7168
  intermediate_size: 18432
  kv_lora_rank: 512
  max_position_embeddings: 131072
  moe_intermediate_size: 2048
  n_group: 1
  n_routed_experts: 384
  n_shared_experts: 1
  num_attention_heads: 64
  num_experts_per_tok: 8
  num_hidden_layers: 61
  num_key_value_heads: 64
  num_nextn_predict_layers: 0
  q_lora_rank: 1536
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  quantization_config:
    activation_scheme: dynamic
    fmt: e4m3
    quant_method: fp8
    weight_block_size: [128, 128]
  rope_theta: 50000.0
  routed_scaling_factor: 2.827
  rope_scaling: {beta_fast: 1.0, beta_slow: 1.0, factor: 32.0, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096,
    type: yarn}
  tie_word_embeddings: false
  topk_group: 1
  torch_dtype: bfloat16
  v_head_dim: 128
  vocab_size: 163840
