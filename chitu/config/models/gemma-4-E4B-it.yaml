name: gemma-4-E4B-it
source: google/gemma-4-E4B-it
architecture:
  model_type: gemma4
  dtype: bfloat16
  tie_word_embeddings: true
  eos_token_id: 1
  final_logit_softcapping: 30.0
  head_dim: 256
  hidden_size: 2560
  intermediate_size: 10240
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention]
  max_position_embeddings: 131072
  num_hidden_layers: 42
  num_key_value_heads: 2
  num_kv_shared_layers: 18
  sliding_window: 512
  vocab_size: 262144
