# yaml-language-server: $schema=config.schema.json
# Tiny Shakespeare in byte pairs that are learned from the text. For GPT-2's: data.tokenizer=gpt2
extends: shakespeare_best
data:
  tokenizer: bpe
  vocab_size: 1024  # a megabyte has too few examples of each token for more
model:
  block_size: 128
optimizer:
  weight_decay: 0.5
trainer:
  max_iters: 1000
  batch_size: 16
  eval_interval: 200
sample:
  max_new_tokens: 150
