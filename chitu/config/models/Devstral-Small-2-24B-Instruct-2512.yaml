name: Devstral-Small-2-24B-Instruct-2512
source: mistralai/Devstral-Small-2-24B-Instruct-2512
architecture:
  model_type: mistral3
  dtype: bfloat16
  quantization_config:
    activation_scheme: static
    dequantize: false
    modules_to_not_convert: [model.vision_tower, model.multi_modal_projector, lm_head]
    quant_method: fp8
    weight_block_size: null
  tie_word_embeddings: false
  head_dim: 128
  hidden_size: 5120
  intermediate_size: 32768
  max_position_embeddings: 393216
  num_attention_heads: 32
  num_hidden_layers: 40
  num_key_value_heads: 8
  rope_parameters: {beta_fast: 32.0, beta_slow: 1.0, factor: 48.0, llama_4_scaling_beta: 0.1, mscale: 1.0,
    mscale_all_dim: 1.0, original_max_position_embeddings: 8192, rope_theta: 100000000.0, rope_type: yarn,
    type: yarn}
  vocab_size: 131072
