name: gpt-oss-20b
source: openai/gpt-oss-20b
architecture:
  model_type: gpt_oss
  eos_token_id: 200002
  head_dim: 64
  hidden_size: 2880
  intermediate_size: 2880
  layer_types: [sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention,
    full_attention, sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention,
    full_attention, sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention,
    full_attention, sliding_attention, full_attention, sliding_attention, full_attention, sliding_attention,
    full_attention]
  max_position_embeddings: 131072
  num_attention_heads: 64
  num_hidden_layers: 24
  num_key_value_heads: 8
  num_local_experts: 32
  quantization_config:
    modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens,
      lm_head]
    quant_method: mxfp4
  sliding_window: 128
  tie_word_embeddings: false
  vocab_size: 201088
