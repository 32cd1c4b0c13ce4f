name: gemma-3-1b-it
source: google/gemma-3-1b-it
architecture:
  model_type: gemma3_text
  vocab_size: 262144
  hidden_size: 1152
  intermediate_size: 6912
  num_hidden_layers: 26
  num_attention_heads: 4
  num_key_value_heads: 1
  head_dim: 256
  query_pre_attn_scalar: 256
  sliding_window: 512
  sliding_window_pattern: 6
  hidden_activation: gelu_pytorch_tanh
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 32768
  rope_theta: 1000000
  rope_local_base_freq: 10000
  rope_scaling: null
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: [1, 106]
