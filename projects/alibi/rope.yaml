extends: learned.yaml
name: alibi-rope
model:
  position: rope
