extends: gpt.yaml
name: ladder-bigram
model:
  class: {path: "bigram.py:Bigram"}
optimizer:
  betas: [0.9, 0.999]  # rare pairs need a long average
  learning_rate: 0.1  # each logit is a weight of its own, and must move by several units
