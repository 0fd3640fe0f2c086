extends: learned.yaml
model:
  position: none
  attention_class: {path: "alibi.py:ALiBi"}
