# Which package of Python's standard library is a docstring from? `make demo` writes the data and runs this.
name: docstrings
task: classification
model:
  pretrained: google/bert_uncased_L-2_H-128_A-2
data:
  train: ../runs/data/docstrings.csv
  text: text
  label: package
  val_fraction: 0.15
train: {epochs: 8, batch_size: 32, clip_norm: 1.0}
optimizer: {type: adamw, lr: 1e-3, weight_decay: 0.01}
schedule: {type: linear, warmup_fraction: 0.1}
validation: {metric: accuracy}
cluster: {nodes: 2, cpu: 2, memory: 4Gi}
