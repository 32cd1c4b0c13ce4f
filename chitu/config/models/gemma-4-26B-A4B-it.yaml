name: gemma-4-26B-A4B-it
source: google/gemma-4-26B-A4B-it
architecture:
  model_type: gemma4
  dtype: bfloat16
  tie_word_embeddings: true
  attention_k_eq_v: true
  enable_moe_block: true
  eos_token_id: 1
  final_logit_softcapping: 30.0
  head_dim: 256
  hidden_size: 2816
  hidden_size_per_layer_input: 0
  intermediate_size: 2112
  layer_types: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention]
  max_position_embeddings: 262144
  moe_intermediate_size: 704
  num_attention_heads: 16
  num_experts: 128
  num_global_key_value_heads: 2
  num_hidden_layers: 30
  num_key_value_heads: 8
  sliding_window: 1024
  top_k_experts: 8
  use_bidirectional_attention: vision
  vocab_size: 262144
