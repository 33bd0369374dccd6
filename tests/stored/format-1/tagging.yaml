name: tagging
seed: 3
output: tagging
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
task: tagging
model:
  pretrained: bert
  dropout: 0.0
  pooling: attention
data:
  train: train.conll
  val: val.conll
  max_length: 16
checkpoint:
  keep: 1
