# The baseline: the textbook GPT, a little shorter, with its table of 64 positions.
extends: shakespeare_char
name: alibi-learned
optimizer:
  warmup_iters: 200
trainer:
  max_iters: 1500
  eval_interval: 500
