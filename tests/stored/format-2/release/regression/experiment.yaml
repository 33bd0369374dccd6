name: regression
task: regression
seed: 3
output: /srv/example/regression
model:
  pretrained: /srv/example/bases/bert
  config: {}
  tokenizer_params: {}
  dropout: 0.1
  freeze:
    encoder: false
    embeddings: false
    layers: []
    bitfit: false
  criterion: mse
  criterion_params: {}
data:
  train: /srv/example/data/table-train.csv
  val: /srv/example/data/table-val.csv
  split_seed: 42
  workers: 0
  header: true
  text: text
  text_pair: answer
  targets:
  - size
  - distance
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
