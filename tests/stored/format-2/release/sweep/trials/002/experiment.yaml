name: sweep-002
task: probe
seed: 1
output: /srv/example/sweep/trials/002
model:
  control: mean
  type: double_linear
  dim_hidden: 4
  activation: relu
  dropout: 0.1
  pooling: mean
  criterion: mse
  criterion_params: {}
  classifies: false
  also_cache: []
data:
  train: /srv/example/data/table-train.csv
  val: /srv/example/data/table-val.csv
  split_seed: 42
  workers: 0
  cache: /srv/example/sweep/cache
  header: true
  multi_label: false
  features:
  - size
  targets:
  - distance
storage: {}
train:
  max_steps: 1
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
