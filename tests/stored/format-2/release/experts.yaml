name: experts
task: causal_lm
seed: 3
output: experts
model:
  tokenizer: bases/untied
  config: {model_type: mixtral, hidden_size: 4, num_hidden_layers: 1, num_attention_heads: 1, num_key_value_heads: 1, intermediate_size: 4,
    num_local_experts: 3, max_position_embeddings: 64, initializer_range: 0.5, tie_word_embeddings: true, output_router_logits: true, router_aux_loss_coef: 0.5}
data: {train: data/tokens, val: data/text-val.txt}
train: {epochs: 3, batch_size: 8}
optimizer: {type: adamw, lr: 0.03}
schedule: {type: linear, warmup_steps: 2}
checkpoint: {keep: 1}
