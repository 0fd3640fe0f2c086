# yaml-language-server: $schema=config.schema.json
# The loss of nanoGPT's GPU recipe, in a few minutes on a CPU.
data:
  source: tinyshakespeare
model:
  arch: modern
  n_layer: 3
  n_head: 2
  n_embd: 128
  block_size: 256
optimizer:
  name: muon
  learning_rate: 6e-3
  betas: [0.8, 0.95]
  weight_decay: 0.3  # over several passes it holds off overfitting better than dropout does
  schedule: wsd
  warmup_iters: 10
  decay_fraction: 0.7
  min_lr_fraction: 0
trainer:
  max_iters: 2000
  batch_size: 8
  eval_interval: 400
  eval_tokens: 16384
