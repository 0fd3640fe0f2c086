# yaml-language-server: $schema=config.schema.json
# The bits per byte of nanoGPT's CPU recipe, in about the time that it takes to import PyTorch.
data:
  source: tinyshakespeare
  tokenizer: bpe
  vocab_size: 1024
model:
  arch: hybrid
  layer_pattern: c  # half a second is too short for attention to learn anything
  n_layer: 1
  n_head: 1
  n_embd: 48
  block_size: 32
  embedding_init: counts  # of which token follows which
optimizer:
  name: muon
  learning_rate: 0.02
  lr_scale: {embedding: 3, vector: 2}
  betas: [0.5, 0.95]  # a short run has no time for long averages
  momentum: 0.8
  weight_decay: 0
  schedule: wsd
  warmup_iters: 2
  decay_fraction: 0.7
  min_lr_fraction: 0
trainer:
  max_iters: 45
  batch_size: 32
  eval_tokens: 4096
sample:
  max_new_tokens: 60
