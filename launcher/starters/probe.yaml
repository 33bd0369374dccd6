# A small head on a frozen language model. Paths are relative to this file.
name: my-probe
task: probe
model:
  type: single_linear  # or double_linear
  language_model: sentence-transformers/all-MiniLM-L6-v2
  criterion: cross_entropy  # for a column of labels; mse or l1 for numbers
data:
  train: train.csv  # a fifth is held out, unless you name data.val
  text: text
  targets: [label]
train: {epochs: 20, batch_size: 64}
optimizer: {type: adamw, lr: 2e-3}
validation: {metric: accuracy}
