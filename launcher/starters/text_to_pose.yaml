# From text to glosses and pose frames. Paths are relative to this file.
name: my-signer
task: text_to_pose
model:
  hidden_size: 256
  layers: 2
  heads: 4
  loss_weights: {translation: 1.0, generation: 1.0}  # 0 removes a decoder
data:
  train: train.jsonl  # lines of {"text": ..., "gloss": ..., "pose": [[...], ...]}
  val_fraction: 0.1
train: {epochs: 100, batch_size: 16, clip_norm: 5.0}
optimizer: {type: adam, lr: 1e-3}
schedule: {type: plateau, factor: 0.7, patience: 3, min_lr: 1e-5}
validation: {metric: dtw}
