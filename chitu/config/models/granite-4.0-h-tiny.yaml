name: granite-4.0-h-tiny
source: ibm-granite/granite-4.0-h-tiny
architecture:
  model_type: granitemoehybrid
  attention_multiplier: 0.0078125
  embedding_multiplier: 12
  eos_token_id: 100257
  hidden_size: 1536
  intermediate_size: 512
  layer_types: [mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba, mamba, mamba,
    mamba, mamba, mamba, attention, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba,
    attention, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba, mamba, attention, mamba, mamba,
    mamba, mamba]
  logits_scaling: 6
  mamba_d_state: 128
  mamba_n_heads: 48
  max_position_embeddings: 131072
  num_attention_heads: 12
  num_experts_per_tok: 6
  num_hidden_layers: 40
  num_key_value_heads: 4
  num_local_experts: 64
  position_embedding_type: nope
  residual_multiplier: 0.22
  rms_norm_eps: 1.0e-05
  tie_word_embeddings: true
  torch_dtype: bfloat16
  vocab_size: 100352
