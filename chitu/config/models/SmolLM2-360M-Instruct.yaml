name: SmolLM2-360M-Instruct
source: HuggingFaceTB/SmolLM2-360M-Instruct
architecture:
  model_type: llama
  vocab_size: 49152
  hidden_size: 960
  intermediate_size: 2560
  num_hidden_layers: 32
  num_attention_heads: 15
  num_key_value_heads: 5
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 8192
  rope_theta: 100000
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: 2
