# Fine-tunes an encoder-decoder to translate or summarize. Paths are relative to this file.
name: my-summarizer
task: seq2seq
model:
  pretrained: google-t5/t5-small
  generation: {max_new_tokens: 64}  # add num_beams: 4 for beam search
data:
  train: train.csv  # a table, or parallel files: {source: train.en, target: train.de}
  val_fraction: 0.1  # or val: val.csv
  source: text
  target: summary
  prefix: "summarize: "  # T5 was pretrained with such prefixes
train: {epochs: 3, batch_size: 16, clip_norm: 1.0}
optimizer: {type: adamw, lr: 3e-4}
schedule: {type: linear, warmup_fraction: 0.05}
validation: {metric: rougeL}  # or bleu, chrf, exact_match or loss
