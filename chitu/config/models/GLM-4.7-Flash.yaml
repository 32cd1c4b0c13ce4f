name: GLM-4.7-Flash
source: zai-org/GLM-4.7-Flash
architecture:
  model_type: glm4_moe_lite
  dtype: bfloat16
  eos_token_id: [154820, 154827, 154829]
  hidden_size: 2048
  intermediate_size: 10240
  kv_lora_rank: 512
  max_position_embeddings: 202752
  moe_intermediate_size: 1536
  n_routed_experts: 64
  num_attention_heads: 20
  num_experts_per_tok: 4
  num_hidden_layers: 47
  num_key_value_heads: 20
  q_lora_rank: 768
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  rope_theta: 1000000
  tie_word_embeddings: false
  v_head_dim: 256
  vocab_size: 154880
