name: Qwen3.5-27B
source: Qwen/Qwen3.5-27B
tool_call_parser: qwen3_coder
reasoning_parser: qwen3
architecture:
  model_type: qwen3_5
  dtype: bfloat16
  eos_token_id: 248044
  head_dim: 256
  hidden_act: silu
  hidden_size: 5120
  intermediate_size: 17408
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention, linear_attention, linear_attention, linear_attention,
    full_attention, linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention, linear_attention, linear_attention, linear_attention,
    full_attention, linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention, linear_attention, linear_attention, linear_attention,
    full_attention, linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention, linear_attention, linear_attention, linear_attention,
    full_attention, linear_attention, linear_attention, linear_attention, full_attention, linear_attention,
    linear_attention, linear_attention, full_attention, linear_attention, linear_attention, linear_attention,
    full_attention, linear_attention, linear_attention, linear_attention, full_attention]
  linear_conv_kernel_dim: 4
  linear_key_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 48
  linear_value_head_dim: 128
  max_position_embeddings: 262144
  mtp_num_hidden_layers: 1
  num_attention_heads: 24
  num_hidden_layers: 64
  num_key_value_heads: 4
  rms_norm_eps: 1.0e-06
  vocab_size: 248320
  vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16, patch_size: 16}
  rope_parameters: {rope_type: default, rope_theta: 10000000, partial_rotary_factor: 0.25}
  tie_word_embeddings: false
