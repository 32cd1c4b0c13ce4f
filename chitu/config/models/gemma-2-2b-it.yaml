name: gemma-2-2b-it
source: google/gemma-2-2b-it
architecture:
  model_type: gemma2
  eos_token_id: [1, 107]
  head_dim: 256
  hidden_size: 2304
  intermediate_size: 9216
  max_position_embeddings: 8192
  num_hidden_layers: 26
  num_key_value_heads: 4
  sliding_window: 4096
  torch_dtype: bfloat16
  vocab_size: 256000
