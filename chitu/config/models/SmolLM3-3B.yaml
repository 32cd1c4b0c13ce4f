name: SmolLM3-3B
source: HuggingFaceTB/SmolLM3-3B
architecture:
  model_type: smollm3
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 4
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 65536
  rope_theta: 5000000
  no_rope_layer_interval: 4
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: 128012
