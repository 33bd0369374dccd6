name: exact
task: causal_lm
seed: 3
output: exact
model: {pretrained: bases/tied, dropout: 0.1}
data: {train: data/completions-train.jsonl, val: data/completions-val.jsonl}
train: {epochs: 3, batch_size: 8, micro_batches: 5, exact: true}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
