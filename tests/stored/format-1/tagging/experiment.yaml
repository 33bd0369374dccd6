name: tagging
task: tagging
seed: 3
output: /srv/example/tagging
model:
  pretrained: /srv/example/bert
  config: {}
  tokenizer_params: {}
  dropout: 0.0
  freeze:
    encoder: false
    embeddings: false
    layers: []
    bitfit: false
  criterion_params: {}
  pooling: attention
data:
  train: /srv/example/train.conll
  val: /srv/example/val.conll
  split_seed: 42
  workers: 0
  tokens: tokens
  tags: tags
  max_length: 16
storage: {}
train:
  epochs: 3
  batch_size: 8
  shuffle: true
  precision: fp32
  clip_norm: 1.0
  device: auto
  gradient_checkpointing: false
  compile: false
optimizer:
  type: adamw
  lr: 0.01
  weight_decay: 0.01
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
