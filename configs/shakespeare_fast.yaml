# yaml-language-server: $schema=config.schema.json
# The loss of nanoGPT's CPU recipe, in a few seconds.
data:
  source: tinyshakespeare
model:
  arch: modern
  n_layer: 2
  n_head: 1
  n_embd: 64
  block_size: 64
optimizer:
  name: muon
  learning_rate: 0.025
  lr_scale: {embedding: 0.5, head: 0.3, vector: 3}
  betas: [0.6, 0.9]  # a short run has no time for long averages
  momentum: 0.8
  weight_decay: 0.05
  schedule: wsd
  warmup_iters: 3
  decay_fraction: 0.6
  min_lr_fraction: 0
trainer:
  max_iters: 320  # Shakespeare needs fewer, but code or Chinese does not
  batch_size: 16
  eval_tokens: 4096
sample:
  max_new_tokens: 120
