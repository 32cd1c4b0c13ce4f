name: gemma-4-E2B-it
source: google/gemma-4-E2B-it
architecture:
  model_type: gemma4
  dtype: bfloat16
  tie_word_embeddings: true
  eos_token_id: 1
  final_logit_softcapping: 30.0
  head_dim: 256
  hidden_size: 1536
  intermediate_size: 6144
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention,
    sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
    sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention,
    sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention,
    sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention]
  max_position_embeddings: 131072
  num_hidden_layers: 35
  num_key_value_heads: 1
  num_kv_shared_layers: 20
  sliding_window: 512
  use_double_wide_mlp: true
  vocab_size: 262144
