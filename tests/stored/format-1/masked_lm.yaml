name: masked_lm
seed: 3
output: masked_lm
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
task: masked_lm
model:
  pretrained: bert
  dropout: 0.0
data:
  train: corpus
  val: val.txt
checkpoint:
  keep: 1
