name: gemma-2-9b-it
source: google/gemma-2-9b-it
architecture:
  model_type: gemma2
  eos_token_id: 1
  head_dim: 256
  hidden_size: 3584
  intermediate_size: 14336
  max_position_embeddings: 8192
  num_attention_heads: 16
  num_hidden_layers: 42
  num_key_value_heads: 8
  sliding_window: 4096
  torch_dtype: bfloat16
  vocab_size: 256000
