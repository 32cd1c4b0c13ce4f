name: ms-marco-MiniLM-L6-v2
source: cross-encoder/ms-marco-MiniLM-L6-v2
task: score
architecture:
  model_type: bert
  vocab_size: 30522
  hidden_size: 384
  intermediate_size: 1536
  num_hidden_layers: 6
  num_attention_heads: 12
  hidden_act: gelu
  layer_norm_eps: 1.0e-12
  max_position_embeddings: 512
  type_vocab_size: 2
  architectures: [BertForSequenceClassification]
  num_labels: 1
  sbert_ce_default_activation_function: torch.nn.modules.linear.Identity
