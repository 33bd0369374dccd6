name: lora-untied
task: causal_lm
seed: 3
output: lora-untied
model: {pretrained: bases/untied, lora: {rank: 2, dropout: 0.1}, added_tokens: [pond, barn]}
data: {train: data/alpaca-train.jsonl, val: data/alpaca-val.jsonl}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
