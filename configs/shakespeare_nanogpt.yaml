# yaml-language-server: $schema=config.schema.json
# nanoGPT's recipe for a CPU, which ends at a validation loss of about 1.9.
data:
  source: tinyshakespeare
model:
  arch: gpt2
  n_layer: 4
  n_head: 4
  n_embd: 128
  block_size: 64
  bias: false
  activation: gelu
optimizer:
  learning_rate: 1e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
  schedule: cosine
  warmup_iters: 100
  min_lr_fraction: 0.1
trainer:
  max_iters: 2000
  batch_size: 12
  grad_norm_clip: 1.0
