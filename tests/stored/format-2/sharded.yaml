name: sharded
task: probe
seed: 3
output: sharded
model: {type: double_linear, dim_hidden: 4, dropout: 0.1}
data: {train: line.csv, features: x, targets: y, val_fraction: 0.2}
train: {epochs: 3, batch_size: 8, micro_batches: 5, shard: all}
optimizer: {type: adamw, lr: 0.01}
checkpoint: {keep: 1}
