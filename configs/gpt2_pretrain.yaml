# yaml-language-server: $schema=config.schema.json
# GPT-2 124M from scratch on 10 billion tokens. This is work for GPUs: see docs/scaling.md.
# Give the data on the command line: data.source='fineweb-edu/*.parquet'
data:
  tokenizer: gpt2
  val_fraction: 0.0005
model:
  arch: gpt2
  size: gpt2
optimizer:
  learning_rate: 6e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
  schedule: cosine
  warmup_iters: 700
trainer:
  max_iters: 19_000
  batch_size: 512       # x 1,024 = 524,288 tokens a step, on any number of GPUs
  micro_batch_size: 16  # raise it as far as the card's memory allows
  eval_tokens: 1e6
  compile: true
