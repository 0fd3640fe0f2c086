data:
  dataset:
    path: "sort.py:Lists"
    args: {length: 6, values: 10}
model:
  arch: gpt2
  size: gpt-nano
  block_size: 11  # 2 x length - 1
optimizer:
  learning_rate: 3e-3
  min_lr_fraction: 0
trainer:
  max_iters: 800
  batch_size: 64
  eval_interval: 200
sample:
  prompt: "3 9 0 3 7 1"
  temperature: 0
  max_new_tokens: 6
callbacks:
  - path: "sort.py:Accuracy"
