name: gemma-4-31B-it
source: google/gemma-4-31B-it
architecture:
  model_type: gemma4
  dtype: bfloat16
  tie_word_embeddings: true
  eos_token_id: 1
  attention_k_eq_v: true
  final_logit_softcapping: 30.0
  head_dim: 256
  hidden_size: 5376
  hidden_size_per_layer_input: 0
  intermediate_size: 21504
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention]
  max_position_embeddings: 262144
  num_attention_heads: 32
  num_global_key_value_heads: 4
  num_hidden_layers: 60
  num_key_value_heads: 16
  sliding_window: 1024
  use_bidirectional_attention: vision
  vocab_size: 262144
