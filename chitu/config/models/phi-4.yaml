name: phi-4
source: microsoft/phi-4
architecture:
  model_type: phi3
  eos_token_id: 100265
  hidden_size: 5120
  intermediate_size: 17920
  max_position_embeddings: 16384
  num_attention_heads: 40
  num_hidden_layers: 40
  num_key_value_heads: 10
  rope_theta: 250000.0
  tie_word_embeddings: false
  torch_dtype: bfloat16
  vocab_size: 100352
