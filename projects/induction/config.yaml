data:
  dataset: {path: "induction.py:Repeats"}
model:
  arch: gpt2
  n_layer: 2  # the fewest that can hold an induction head
  n_head: 4
  n_embd: 64
  block_size: 32
  mlp_ratio: 1
  activation: relu
  tie_head: false
optimizer:
  # AdamW teaches all four heads the same trick. With SGD and weight decay, one head wins.
  class: {path: "torch.optim:SGD", args: {momentum: 0.9}}
  learning_rate: 0.1
  weight_decay: 2e-3
  warmup_iters: 50
trainer:
  max_iters: 2000
  batch_size: 32
  eval_interval: 100
sample:
  prompt: "qfzakwmqf"
  temperature: 0
  max_new_tokens: 19
callbacks:
  - path: "induction.py:InductionScore"
