# yaml-language-server: $schema=config.schema.json
# Invents names, from a list of 32,033. About half a minute on a CPU.
data:
  source: names
  format: lines
model:
  arch: modern
  n_layer: 2
  n_head: 4
  n_embd: 128
  block_size: 16  # the longest name and its boundary
optimizer:
  name: muon
  learning_rate: 0.01
  betas: [0.8, 0.95]
  weight_decay: 0.4
  schedule: wsd
  warmup_iters: 10
  decay_fraction: 0.7
  min_lr_fraction: 0
trainer:
  max_iters: 400
  batch_size: 256
  micro_batch_size: 128  # short names run apart from long ones, with less padding
  eval_interval: 100
sample:
  temperature: 1.0
