name: experts
task: causal_lm
seed: 3
output: /srv/example/experts
model:
  config:
    model_type: mixtral
    hidden_size: 4
    num_hidden_layers: 1
    num_attention_heads: 1
    num_key_value_heads: 1
    intermediate_size: 4
    num_local_experts: 3
    max_position_embeddings: 64
    initializer_range: 0.5
    tie_word_embeddings: true
    output_router_logits: true
    router_aux_loss_coef: 0.5
  tokenizer: /srv/example/bases/untied
  tokenizer_params: {}
  freeze:
    encoder: false
    embeddings: false
    layers: []
    bitfit: false
  chat_template_params: {}
data:
  train: /srv/example/data/tokens
  val: /srv/example/data/text-val.txt
  split_seed: 42
  workers: 0
  header: true
storage: {}
train:
  epochs: 3
  batch_size: 8
  exact: false
  shard: none
  shuffle: true
  precision: fp32
  device: auto
  gradient_checkpointing: false
  compile: false
optimizer:
  type: adamw
  lr: 0.03
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
schedule:
  type: linear
  warmup_steps: 2
  min_lr: 0.0
validation:
  metric: loss
  on_train: false
checkpoint:
  every_seconds: 600.0
  keep: 1
logging:
  every_steps: 50
  tensorboard: false
