name: gemma-3-12b-it
source: google/gemma-3-12b-it
architecture:
  model_type: gemma3
  vocab_size: 262208
  hidden_size: 3840
  intermediate_size: 15360
  num_hidden_layers: 48
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 256
  query_pre_attn_scalar: 256
  sliding_window: 1024
  sliding_window_pattern: 6
  hidden_activation: gelu_pytorch_tanh
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 131072
  rope_theta: 1000000
  rope_local_base_freq: 10000
  rope_scaling: {rope_type: linear, factor: 8.0}
  vision_config: {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304, num_attention_heads: 16, image_size: 896,
    patch_size: 14}
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: [1, 106]
