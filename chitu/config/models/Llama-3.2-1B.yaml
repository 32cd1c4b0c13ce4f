# A base model with no chat template, in a gated repo: the download needs HF_TOKEN.
name: Llama-3.2-1B
source: meta-llama/Llama-3.2-1B
architecture:
  model_type: llama
  vocab_size: 128256
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 131072
  rope_theta: 500000.0
  rope_scaling:
    factor: 32.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_max_position_embeddings: 8192
    rope_type: llama3
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: 128001
