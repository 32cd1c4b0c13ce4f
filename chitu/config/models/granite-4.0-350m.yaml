name: granite-4.0-350m
source: ibm-granite/granite-4.0-350m
architecture:
  model_type: granitemoehybrid
  attention_multiplier: 0.015625
  embedding_multiplier: 12
  eos_token_id: 100257
  hidden_size: 1024
  intermediate_size: 2048
  layer_types: [attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention, attention, attention, attention, attention, attention, attention, attention,
    attention, attention]
  logits_scaling: 4
  max_position_embeddings: 32768
  num_attention_heads: 16
  num_experts_per_tok: 0
  num_hidden_layers: 28
  num_key_value_heads: 4
  num_local_experts: 0
  position_embedding_type: rope
  residual_multiplier: 0.263
  rms_norm_eps: 1.0e-05
  rope_theta: 10000000
  shared_intermediate_size: 2048
  tie_word_embeddings: true
  torch_dtype: bfloat16
  vocab_size: 100352
