# yaml-language-server: $schema=config.schema.json
# The recipe of Andrej Karpathy's microgpt: 4,192 parameters, one name a step. A few seconds.
data:
  source: names
  format: lines
model:
  arch: microgpt
  n_layer: 1
  n_head: 4
  n_embd: 16
  block_size: 16
optimizer:
  learning_rate: 0.01
  betas: [0.85, 0.99]
  weight_decay: 0
  schedule: linear
  warmup_iters: 0
  min_lr_fraction: 0
trainer:
  max_iters: 1000
  batch_size: 1
  grad_norm_clip: null
  log_interval: 50  # one name's loss is noisy
sample:
  num_samples: 20
  temperature: 0.5
  max_new_tokens: 16
