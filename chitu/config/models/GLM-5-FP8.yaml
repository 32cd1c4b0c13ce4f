name: GLM-5-FP8
source: zai-org/GLM-5-FP8
tool_call_parser: glm47
reasoning_parser: glm45
architecture:
  model_type: glm_moe_dsa
  dtype: bfloat16
  eos_token_id: [154820, 154827, 154829]
  first_k_dense_replace: 3
  hidden_act: silu
  head_dim: 64
  hidden_size: 6144
  index_head_dim: 128
  index_n_heads: 32
  index_topk: 2048
  indexer_rope_interleave: true
  intermediate_size: 12288
  kv_lora_rank: 512
  max_position_embeddings: 202752
  moe_intermediate_size: 2048
  n_group: 1
  n_routed_experts: 256
  n_shared_experts: 1
  norm_topk_prob: true
  num_attention_heads: 64
  num_experts_per_tok: 8
  num_hidden_layers: 78
  num_key_value_heads: 64
  num_nextn_predict_layers: 1
  q_lora_rank: 2048
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  rms_norm_eps: 1.0e-05
  rope_interleave: true
  rope_parameters: {rope_theta: 1000000, rope_type: default}
  routed_scaling_factor: 2.5
  tie_word_embeddings: false
  topk_group: 1
  v_head_dim: 256
  vocab_size: 154880
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
