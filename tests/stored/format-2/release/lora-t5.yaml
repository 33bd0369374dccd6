name: lora-t5
task: seq2seq
seed: 3
output: lora-t5
model: {pretrained: bases/t5, lora: {rank: 2, dropout: 0.1}, added_tokens: [pond, barn], generation: {max_new_tokens: 3}}
data: {train: data/table-train.csv, val: data/table-val.csv, source: text, target: answer}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
