name: Olmo-3-7B-Instruct
source: allenai/Olmo-3-7B-Instruct
architecture:
  model_type: olmo3
  dtype: bfloat16
  eos_token_id: 100257
  hidden_size: 4096
  intermediate_size: 11008
  layer_types: [sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
    sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
    sliding_attention, sliding_attention, full_attention, sliding_attention, sliding_attention, sliding_attention,
    full_attention, sliding_attention, sliding_attention, sliding_attention, full_attention, sliding_attention,
    sliding_attention, sliding_attention, full_attention]
  max_position_embeddings: 65536
  num_attention_heads: 32
  num_hidden_layers: 32
  num_key_value_heads: 32
  rms_norm_eps: 1.0e-06
  rope_scaling: {attention_factor: 1.2079441541679836, beta_fast: 32, beta_slow: 1, factor: 8.0, original_max_position_embeddings: 8192,
    rope_type: yarn}
  sliding_window: 4096
  tie_word_embeddings: false
  vocab_size: 100278
