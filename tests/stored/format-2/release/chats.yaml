name: chats
task: causal_lm
seed: 3
output: chats
model: {pretrained: bases/tied, dropout: 0.1, generation: {max_new_tokens: 3}}
data: {train: data/chats-train.jsonl, val: data/chats-val.jsonl}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
