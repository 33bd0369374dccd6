# Teaches a small model to call tools, and to answer plainly when none fits. docs/serving.md has the commands.
name: assistant
task: causal_lm
model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: template.jinja
  dtype: nf4
  lora: {rank: 8}
  generation: {max_new_tokens: 64}
data:
  sources:
    tools:
      weight: 3
      train: ../../runs/data/assistant/tools-train.jsonl
      val: ../../runs/data/assistant/tools-val.jsonl
      test: ../../runs/data/assistant/tools-test.jsonl
    chats:
      weight: 1
      train: ../../runs/data/assistant/chats-train.jsonl
      val: ../../runs/data/assistant/chats-val.jsonl
      test: ../../runs/data/assistant/chats-test.jsonl
train: {max_steps: 36, batch_size: 8}
optimizer: {type: adamw, lr: 2e-3}
schedule: {type: linear, warmup_fraction: 0.1}
validation:
  every_steps: 12
  scorers: {right_action: scorers:right_action}
  metric: right_action
  examples: 1
cluster: {code: ., nodes: 2, cpu: 2, memory: 4Gi}
