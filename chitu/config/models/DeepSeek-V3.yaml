name: DeepSeek-V3
source: deepseek-ai/DeepSeek-V3
architecture:
  model_type: deepseek_v3
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 61
  num_attention_heads: 128
  num_key_value_heads: 128
  hidden_act: silu
  rms_norm_eps: 1.0e-06
  max_position_embeddings: 163840
  rope_theta: 10000
  tie_word_embeddings: false
  torch_dtype: bfloat16
  eos_token_id: 1
  rope_scaling:
    beta_fast: 32
    beta_slow: 1
    factor: 40
    mscale: 1.0
    mscale_all_dim: 1.0
    original_max_position_embeddings: 4096
    type: yarn
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  first_k_dense_replace: 3
  moe_intermediate_size: 2048
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  n_group: 8
  topk_group: 4
  norm_topk_prob: true
  routed_scaling_factor: 2.5
  num_nextn_predict_layers: 1
  quantization_config:
    quant_method: fp8
    weight_block_size:
    - 128
    - 128
