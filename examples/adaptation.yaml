# Full fine-tuning, BitFit and LoRA over three seeds. docs/studies.md has the commands, the table and the plot.
name: adaptation
task: classification
model:
  pretrained: google/bert_uncased_L-2_H-128_A-2
data:
  train: ../runs/data/docstrings.csv  # from: python examples/docstrings.py runs/data/docstrings.csv
  text: text
  label: package
  split_column: split
train: {epochs: 6, batch_size: 32, clip_norm: 1.0}
optimizer: {type: adamw, lr: 1e-3}
schedule: {type: linear, warmup_fraction: 0.1}
validation: {metric: accuracy}
sweep:
  seeds: [1, 2, 3]
  variants:
    full: {}
    bitfit: {model.freeze: bitfit, optimizer.lr: 1e-2}
    lora: {model.lora: {rank: 8}, optimizer.lr: 5e-3}
  parallel: 2
