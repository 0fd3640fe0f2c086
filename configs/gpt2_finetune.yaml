# yaml-language-server: $schema=config.schema.json
# GPT-2 124M learns Shakespeare's style, on a CPU, in a few minutes and under 6 GB.
data:
  source: tinyshakespeare
model:
  init_from: gpt2
  block_size: 256
optimizer:
  learning_rate: 1.2e-4
  schedule: linear
  warmup_iters: 4
  min_lr_fraction: 0
trainer:
  max_iters: 64
  batch_size: 2  # on so small a budget, more steps beat larger ones
  eval_interval: 32
  eval_tokens: 2048  # the whole split is scored once, at the end
  log_interval: 4
