name: layers-001
task: probe
seed: 3
output: /srv/example/sweeps/layers/trials/001
model:
  type: double_linear
  dim_hidden: 8
  activation: relu
  dropout: 0.0
  language_model: /srv/example/bert
  layer: 1
  pooling: mean
  criterion: mse
  criterion_params: {}
  classifies: false
  also_cache:
  - layer: 1
    pooling: mean
  - layer: 2
    pooling: mean
data:
  train: /srv/example/train.csv
  val: /srv/example/val.csv
  split_seed: 42
  workers: 0
  cache: /srv/example/sweeps/layers/cache
  text: text
  targets:
  - size
  - reds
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
  lr: 0.0070742265103175125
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
