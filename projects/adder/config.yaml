data:
  dataset: {path: "adder.py:Sums"}
  format: pairs          # so that `sample` applies the template and prints the answer alone
  template: "{prompt}="
model:
  arch: modern
  n_layer: 2
  n_head: 4
  n_embd: 64
  block_size: 10         # 99+99=198 and the boundary
optimizer:
  name: muon
  learning_rate: 6e-3
  schedule: linear
  min_lr_fraction: 0
trainer:
  max_iters: 2000
  batch_size: 128
  eval_interval: 200
sample:
  prompt: "58+67"
  temperature: 0
  max_new_tokens: 4
callbacks:
  - path: "adder.py:Accuracy"
    args: {goal: 1.0}
