name: submitted
task: probe
seed: 3
output: submitted
model: {type: double_linear, dim_hidden: 4, dropout: 0.1}
data: {train: data/table-train.csv, val: data/table-val.csv, features: size, targets: distance}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
