name: all-MiniLM-L6-v2
source: sentence-transformers/all-MiniLM-L6-v2
task: embed
architecture:
  model_type: bert
  vocab_size: 30522
  hidden_size: 384
  intermediate_size: 1536
  num_hidden_layers: 6
  num_attention_heads: 12
  hidden_act: gelu
  layer_norm_eps: 1.0e-12
  max_position_embeddings: 512
  type_vocab_size: 2
