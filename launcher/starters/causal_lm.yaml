# Fine-tunes a decoder on chats, with LoRA. Paths are relative to this file.
name: my-assistant
task: causal_lm
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16}  # remove this to train all weights, at a lower optimizer.lr
data:
  train: train.jsonl  # lines of {"messages": [{"role": "user", "content": ...}, {"role": "assistant", "content": ...}]}
  val_fraction: 0.05  # or val: val.jsonl
train: {epochs: 2, batch_size: 8, clip_norm: 1.0}
optimizer: {type: adamw, lr: 2e-4}
schedule: {type: linear, warmup_fraction: 0.05}
