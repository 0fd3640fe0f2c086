# yaml-language-server: $schema=config.schema.json
# The recipe of minGPT's chargpt. It takes about an hour on a CPU, and shakespeare_char two minutes.
data:
  source: tinyshakespeare
model:
  arch: gpt2
  size: gpt-mini
  block_size: 128
  tie_head: false
  dropout: 0.1
  attention: explicit
optimizer:
  learning_rate: 5e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: constant
  warmup_iters: 0
trainer:
  max_iters: 2000
  batch_size: 64
  grad_norm_clip: 1.0
