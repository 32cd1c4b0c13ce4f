name: LFM2-1.2B
source: LiquidAI/LFM2-1.2B
architecture:
  model_type: lfm2
  block_ff_dim: 12288
  full_attn_idxs: [2, 5, 8, 10, 12, 14]
  hidden_size: 2048
  max_position_embeddings: 128000
  num_attention_heads: 32
  num_hidden_layers: 16
  num_key_value_heads: 8
  vocab_size: 65536
  dtype: bfloat16
