name: sweep
task: probe
seed: 3
output: sweep
model: {type: double_linear, dim_hidden: 4, dropout: 0.1}
data: {train: data/table-train.csv, val: data/table-val.csv, features: size, targets: distance}
train: {epochs: 2, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
sweep:
  space: {optimizer.lr: [0.02, 0.1]}
  sampler: grid
  seeds: [1, 2]
  variants:
    probe: {}
    mean: {model.control: mean}
