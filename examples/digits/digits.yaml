# podtrain run examples/digits/digits.yaml; or, to search the space below, podtrain sweep. It needs scikit-learn.
name: digits
task: digits:Digits
model: {channels: 16}
data: {val_fraction: 0.2}
train: {epochs: 5, batch_size: 32}
optimizer: {type: adamw, lr: 1e-2}
validation: {metric: accuracy}
sweep:
  space:
    optimizer.lr: {min: 1e-4, max: 1e-1, log: true}
    model.channels: [4, 16]
  trials: 6
  parallel: 2
cluster: {code: .}
