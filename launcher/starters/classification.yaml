# Fine-tunes a transformer to label texts. Paths are relative to this file.
name: my-classifier
task: classification
model:
  pretrained: distilbert/distilbert-base-uncased
data:
  train: train.csv  # CSV, TSV, JSON Lines or Parquet
  val_fraction: 0.1  # or val: val.csv
  text: text
  label: label
train: {epochs: 3, batch_size: 32, clip_norm: 1.0}
optimizer: {type: adamw, lr: 5e-5, weight_decay: 0.01}
schedule: {type: linear, warmup_fraction: 0.1}
validation: {metric: accuracy}
