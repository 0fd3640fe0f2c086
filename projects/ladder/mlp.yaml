extends: gpt.yaml
name: ladder-mlp
model:
  class: {path: "mlp.py:MLP"}
