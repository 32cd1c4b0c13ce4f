name: SmolLM2-1.7B-Instruct
source: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: SmolLM2-135M-Instruct
architecture:
  model_type: llama
  vocab_size: 49152
  hidden_size: 2048
  intermediate_size: 8192
  num_hidden_layers: 24
  num_attention_heads: 32
  num_key_value_heads: 32
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 8192
  rope_theta: 130000
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: 2
