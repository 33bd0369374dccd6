name: multi-label
task: classification
seed: 3
output: multi-label
model: {pretrained: bases/bert, dropout: 0.1, class_weights: balanced}
data: {train: data/table-train.csv, val: data/table-val.csv, label: labels, multi_label: true, label_separator: ";"}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
