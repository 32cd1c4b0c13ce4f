name: Qwen3-8B
source: Qwen/Qwen3-8B
architecture:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 40960
  rope_theta: 1000000
  tie_word_embeddings: false
  torch_dtype: bfloat16
  eos_token_id: 151645
