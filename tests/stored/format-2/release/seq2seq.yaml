name: seq2seq
task: seq2seq
seed: 3
output: seq2seq
model: {pretrained: bases/t5, label_smoothing: 0.1, generation: {max_new_tokens: 3}}
data: {train: data/table-train.csv, val: data/table-val.csv, source: text, target: answer, prefix: "see: "}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
