name: lora
task: classification
seed: 3
output: /tmp/example/run
model:
  pretrained: /tmp/example/bert
  config: {}
  tokenizer_params: {}
  dropout: 0.0
  freeze:
    encoder: false
    embeddings: false
    layers: []
    bitfit: false
  lora:
    rank: 2
    dropout: 0.0
    targets:
    - query
  added_tokens:
  - red cat
  criterion_params: {}
data:
  train: /tmp/example/train.csv
  val: /tmp/example/val.csv
  split_seed: 42
  workers: 0
  header: true
  text: text
  label: label
storage: {}
train:
  epochs: 3
  batch_size: 8
  exact: false
  shuffle: true
  precision: fp32
  device: auto
  gradient_checkpointing: false
  compile: false
optimizer:
  type: adamw
  lr: 0.01
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  amsgrad: false
schedule:
  type: constant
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
