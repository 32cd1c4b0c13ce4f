name: Qwen2-7B-Instruct
source: Qwen/Qwen2-7B-Instruct
architecture:
  model_type: qwen2
  vocab_size: 152064
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  hidden_act: silu
  rms_norm_eps: 1.0e-6
  max_position_embeddings: 32768
  rope_theta: 1000000.0
  tie_word_embeddings: false
  torch_dtype: bfloat16
  eos_token_id: 151645
