name: bitfit
seed: 3
output: bitfit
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
task: classification
model:
  pretrained: bert
  dropout: 0.0
  freeze: bitfit
data:
  train: train.csv
  val: val.csv
checkpoint:
  keep: 1
