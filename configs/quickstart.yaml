# yaml-language-server: $schema=config.schema.json
# The Python language reference, which ships with the interpreter: no download, under a minute.
data:
  source: python-reference
model:
  arch: modern
  n_layer: 2
  n_head: 2
  n_embd: 128
  block_size: 128
optimizer:
  name: muon
  learning_rate: 8e-3
  weight_decay: 0.2
  schedule: linear
  warmup_iters: 20
  min_lr_fraction: 0
trainer:
  max_iters: 700
  eval_interval: 100
  eval_tokens: 16384
sample:
  temperature: 0.7
