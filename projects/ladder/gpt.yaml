# The top rung. The others take their data, their optimiser and their length from this file.
name: ladder-gpt
data:
  source: names
  format: lines
model:
  n_layer: 4
  n_embd: 64
  block_size: 16  # the longest name and its boundary
  init_std: 0.08
  activation: gelu
  tie_head: false
optimizer:
  name: muon
  learning_rate: 0.02
  betas: [0.9, 0.99]
  weight_decay: 0.2
  schedule: linear
  warmup_iters: 10
  min_lr_fraction: 0
trainer:
  max_iters: 500
  batch_size: 256
  micro_batch_size: 128  # short names run apart from long ones, with less padding
  eval_interval: 50
sample:
  temperature: 1.0
