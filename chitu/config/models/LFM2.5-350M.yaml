name: LFM2.5-350M
source: LiquidAI/LFM2.5-350M
architecture:
  model_type: lfm2
  dtype: bfloat16
  eos_token_id: 7
  hidden_size: 1024
  intermediate_size: 6656
  layer_types: [conv, conv, full_attention, conv, conv, full_attention, conv, conv, full_attention,
    conv, full_attention, conv, full_attention, conv, full_attention, conv]
  max_position_embeddings: 128000
  num_attention_heads: 16
  num_hidden_layers: 16
  num_key_value_heads: 8
  vocab_size: 65536
