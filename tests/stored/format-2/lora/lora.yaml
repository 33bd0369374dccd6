name: lora
task: classification
seed: 3
output: run
model: {pretrained: bert, dropout: 0.0, lora: {rank: 2, targets: [query]}, added_tokens: [red cat]}
data: {train: train.csv, val: val.csv}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.01}
checkpoint: {keep: 1}
