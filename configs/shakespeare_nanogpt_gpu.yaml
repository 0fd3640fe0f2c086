# yaml-language-server: $schema=config.schema.json
# nanoGPT's recipe for a GPU. Its published best is 1.4697, after which it overfits.
extends: shakespeare_nanogpt
model:
  n_layer: 6
  n_head: 6
  n_embd: 384
  block_size: 256
  dropout: 0.2
trainer:
  max_iters: 5000
  batch_size: 64
  eval_tokens: 200_000  # the whole split
