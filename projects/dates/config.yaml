data:
  source: dates.csv
  format: pairs
  prompt_field: written
  response_field: iso
  template: "{prompt} = "
model:
  arch: llama  # so that it can be exported
  n_layer: 2
  n_head: 4
  n_embd: 64
  block_size: 32
optimizer:
  name: muon
  learning_rate: 5e-3
  schedule: linear
  min_lr_fraction: 0
trainer:
  max_iters: 800
  batch_size: 32
  eval_interval: 100
sample:
  prompt: "July 20, 1969"
  temperature: 0
  max_new_tokens: 20
