name: sharded
task: causal_lm
seed: 3
output: sharded
model: {pretrained: bases/tied}
data: {train: data/text-train.txt, val: data/text-val.txt}
train: {epochs: 3, batch_size: 8, micro_batches: 2, shard: all}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
