# Fine-tunes a transformer to give texts a score. Paths are relative to this file.
name: my-regression
task: regression
model:
  pretrained: distilbert/distilbert-base-uncased
data:
  train: train.csv  # CSV, TSV, JSON Lines or Parquet
  val_fraction: 0.1  # or val: val.csv
  text: text  # and text_pair, for a pair of texts
  targets: [score]
train: {epochs: 3, batch_size: 32, clip_norm: 1.0}
optimizer: {type: adamw, lr: 5e-5, weight_decay: 0.01}
schedule: {type: linear, warmup_fraction: 0.1}
validation: {metric: spearman}
