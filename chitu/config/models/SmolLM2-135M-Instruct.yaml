name: SmolLM2-135M-Instruct
source: HuggingFaceTB/SmolLM2-135M-Instruct
architecture:
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  max_position_embeddings: 8192
  rope_theta: 100000
  tie_word_embeddings: true
  torch_dtype: bfloat16
  eos_token_id: 2
