name: layers
seed: 3
output: layers
train:
  epochs: 3
  batch_size: 8
  clip_norm: 1.0
optimizer:
  type: adamw
  lr: 0.01
  weight_decay: 0.01
schedule:
  type: linear
  warmup_steps: 2
task: probe
model:
  type: double_linear
  dim_hidden: 8
  language_model: "../bert"
  dropout: 0.0
data:
  train: "../train.csv"
  val: "../val.csv"
  text: text
  targets:
  - size
  - reds
checkpoint:
  keep: 1
sweep:
  sampler: random
  trials: 3
  space:
    model.layer:
    - 1
    - 2
    optimizer.lr:
      min: 0.001
      max: 0.1
      log: true
