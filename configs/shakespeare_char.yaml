# yaml-language-server: $schema=config.schema.json
# The textbook GPT on Tiny Shakespeare, character by character. A minute or two on a CPU.
data:
  source: tinyshakespeare
model:
  arch: gpt2
  n_layer: 2        # in so short a run, more steps beat more layers
  n_head: 4
  n_embd: 128
  block_size: 64
  init_std: 0.06    # GPT-2's 0.02 suits a width of 768; a narrow model learns faster from more
  activation: gelu  # on a CPU, exact GELU is three times as fast as GPT-2's approximation
  tie_head: false   # with 65 tokens, sharing the matrix saves nothing
optimizer:
  name: adamw
  learning_rate: 6e-3
  betas: [0.9, 0.99]
  weight_decay: 0.25
  schedule: cosine
  warmup_iters: 300
  min_lr_fraction: 0.02
trainer:
  max_iters: 2200
  batch_size: 24
  grad_norm_clip: 1.0
  eval_interval: 200
  eval_tokens: 16384
