name: lora-tied
task: causal_lm
seed: 3
output: lora-tied
model: {pretrained: bases/tied, lora: {rank: 2, dropout: 0.1}, added_tokens: [pond, barn]}
data: {train: data/chats-train.jsonl, val: data/chats-val.jsonl}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
