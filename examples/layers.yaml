# A linear probe on each layer, with its controls. docs/studies.md has the commands, the table and the plot.
name: layers
task: probe
model:
  language_model: google/bert_uncased_L-2_H-128_A-2
  criterion: cross_entropy
data:
  train: ../runs/data/docstrings.csv  # from: python examples/docstrings.py runs/data/docstrings.csv
  text: text
  targets: package
  split_column: split
train: {epochs: 20, batch_size: 64}
optimizer: {type: adamw, lr: 1e-2}
schedule: {type: linear}
validation: {metric: accuracy, every_steps: 100}
sweep:
  space:
    model.layer: [0, 1, 2]  # 0 is the embeddings
  sampler: grid
  variants:
    probe: {}
    random encoder: {model.control: random_encoder}
    shuffled labels: {model.control: shuffled_labels}
    majority: {model.control: majority}
  parallel: 2
