# yaml-language-server: $schema=config.schema.json
# GPT-2 124M learns Shakespeare's style, on a CPU, in a few minutes and under 6 GB.
data:
  source: tinyshakespeare
model:
  init_from: gpt2
  block_size: 256
optimizer:
  learning_rate: 2e-4
  schedule: linear
  warmup_iters: 4
  min_lr_fraction: 0
trainer:
  max_iters: 36
  batch_size: 4
  eval_interval: 18
  eval_tokens: 2048  # the whole split is scored once, at the end
  log_interval: 1
sample:
  prompt: "ROMEO:\n"
  max_new_tokens: 80
