name: Ministral-3-3B-Instruct-2512
source: mistralai/Ministral-3-3B-Instruct-2512-BF16
architecture:
  model_type: mistral3
  dtype: bfloat16
  eos_token_id: 2
  head_dim: 128
  hidden_size: 3072
  intermediate_size: 9216
  max_position_embeddings: 262144
  num_attention_heads: 32
  num_hidden_layers: 26
  num_key_value_heads: 8
  rope_parameters: {beta_fast: 32.0, beta_slow: 1.0, factor: 16.0, llama_4_scaling_beta: 0.1, mscale: 1.0,
    mscale_all_dim: 1.0, original_max_position_embeddings: 16384, rope_theta: 1000000.0, rope_type: yarn,
    type: yarn}
  tie_word_embeddings: true
  vocab_size: 131072
