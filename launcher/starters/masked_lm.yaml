# Pretrains a small BERT from scratch. Paths are relative to this file.
name: my-language-model
task: masked_lm
model:
  tokenizer: google-bert/bert-base-uncased
  config: {model_type: bert, hidden_size: 256, num_hidden_layers: 4, num_attention_heads: 4, intermediate_size: 1024}
data:
  train: train.txt  # one document a line; or, for a large corpus, the output of `podtrain preprocess`
  val_fraction: 0.01
  max_length: 256
train: {max_steps: 10000, max_tokens: 8192, clip_norm: 1.0}
optimizer: {type: adamw, lr: 5e-4, betas: [0.9, 0.98], weight_decay: 0.01}
schedule: {type: linear, warmup_steps: 500}
validation: {every_steps: 1000}
