name: regression
task: regression
seed: 3
output: regression
model: {pretrained: bases/bert, dropout: 0.1}
data: {train: data/table-train.csv, val: data/table-val.csv, text_pair: answer, targets: [size, distance]}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
