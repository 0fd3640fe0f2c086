# yaml-language-server: $schema=config.schema.json
# Tiny Shakespeare in byte pairs that are learned from the text. For GPT-2's: data.tokenizer=gpt2
data:
  source: tinyshakespeare
  tokenizer: bpe
  vocab_size: 1024  # a megabyte has too few examples of each token for more
model:
  arch: modern
  n_layer: 3
  n_head: 2
  n_embd: 128
  block_size: 128
optimizer:
  name: muon
  learning_rate: 6e-3
  betas: [0.8, 0.95]
  weight_decay: 0.5
  schedule: wsd
  warmup_iters: 10
  decay_fraction: 0.7
  min_lr_fraction: 0
trainer:
  max_iters: 1000
  batch_size: 16
  eval_interval: 200
  eval_tokens: 16384
sample:
  max_new_tokens: 150
