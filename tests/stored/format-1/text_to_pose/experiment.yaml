name: text_to_pose
task: text_to_pose
seed: 3
output: /srv/example/text_to_pose
model:
  hidden_size: 8
  layers: 1
  heads: 2
  dropout: 0.0
  pose_noise: 0.0
  beam_size: 2
  loss_weights:
    translation: 1.0
    generation: 1.0
  pose_penalties:
    continuity: 0.1
    variance: 0.1
    rotation: 0.1
    rotation_dims:
    - 0
data:
  train: /srv/example/train.jsonl
  val: /srv/example/val.jsonl
  split_seed: 42
  workers: 0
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
  examples: 3
checkpoint:
  every_seconds: 600.0
  keep: 1
logging:
  every_steps: 50
  tensorboard: false
