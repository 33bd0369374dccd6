name: text_to_pose
seed: 3
output: text_to_pose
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
task: text_to_pose
model:
  hidden_size: 8
  layers: 1
  heads: 2
  beam_size: 2
  loss_weights: {}
  pose_penalties:
    continuity: 0.1
    variance: 0.1
    rotation: 0.1
  dropout: 0.0
  pose_noise: 0.0
data:
  train: train.jsonl
  val: val.jsonl
checkpoint:
  keep: 1
