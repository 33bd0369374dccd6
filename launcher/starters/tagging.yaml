# Fine-tunes a transformer to tag words. Paths are relative to this file.
name: my-tagger
task: tagging
model:
  pretrained: google-bert/bert-base-cased
data:
  train: train.conll  # CoNLL columns, CoNLL-U or JSON Lines
  val_fraction: 0.1  # or val: val.conll
train: {epochs: 3, batch_size: 32, clip_norm: 1.0}
optimizer: {type: adamw, lr: 5e-5, weight_decay: 0.01}
schedule: {type: linear, warmup_fraction: 0.1}
validation: {metric: accuracy}  # f1, for BIO tags
