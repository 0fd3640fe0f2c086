# yaml-language-server: $schema=config.schema.json
# Better than nanoGPT's GPU recipe, in a minute or two on a CPU.
data:
  source: tinyshakespeare
  tokenizer: bpe
  vocab_size: 1024  # with more, the model learns the plays by heart
model:
  arch: hybrid
  n_layer: 4
  n_head: 3
  n_embd: 96
  block_size: 128
optimizer:
  name: muon
  learning_rate: 0.0115
  lr_scale: {embedding: 3, vector: 2}
  betas: [0.9, 0.99]
  weight_decay: 0.5
  schedule: wsd
  warmup_iters: 20
  decay_fraction: 0.7
  min_lr_fraction: 0
trainer:
  max_iters: 1200
  batch_size: 16
  token_noise: 0.05  # over several passes it does what dropout does, and costs no time
  eval_interval: 300
  eval_tokens: 16384
sample:
  max_new_tokens: 150
