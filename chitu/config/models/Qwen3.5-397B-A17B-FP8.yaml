name: Qwen3.5-397B-A17B-FP8
source: Qwen/Qwen3.5-397B-A17B-FP8
tool_call_parser: qwen3_coder
reasoning_parser: qwen3
architecture:
  model_type: qwen3_5_moe
  dtype: bfloat16
  eos_token_id: 248044
  head_dim: 256
  hidden_act: silu
  hidden_size: 4096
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
    full_attention]
  linear_conv_kernel_dim: 4
  linear_key_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 64
  linear_value_head_dim: 128
  max_position_embeddings: 262144
  moe_intermediate_size: 1024
  mtp_num_hidden_layers: 1
  num_attention_heads: 32
  num_experts: 512
  num_experts_per_tok: 10
  num_hidden_layers: 60
  num_key_value_heads: 2
  rms_norm_eps: 1.0e-06
  shared_expert_intermediate_size: 1024
  vocab_size: 248320
  vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16, patch_size: 16}
  rope_parameters: {rope_type: default, rope_theta: 10000000, partial_rotary_factor: 0.25}
  tie_word_embeddings: false
  quantization_config:
    quant_method: fp8
    weight_block_size: [128, 128]
