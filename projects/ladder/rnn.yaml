extends: gpt.yaml
name: ladder-rnn
model:
  class: {path: "rnn.py:RNN"}
