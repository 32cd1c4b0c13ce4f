name: GLM-4.5-Air
source: zai-org/GLM-4.5-Air
architecture:
  model_type: glm4_moe
  attention_bias: true
  eos_token_id: [151329, 151336, 151338]
  head_dim: 128
  hidden_size: 4096
  intermediate_size: 10944
  max_position_embeddings: 131072
  moe_intermediate_size: 1408
  n_routed_experts: 128
  num_attention_heads: 96
  num_experts_per_tok: 8
  num_hidden_layers: 46
  num_key_value_heads: 8
  rope_theta: 1000000
  tie_word_embeddings: false
  torch_dtype: bfloat16
  vocab_size: 151552
