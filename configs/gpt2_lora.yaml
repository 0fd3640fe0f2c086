# yaml-language-server: $schema=config.schema.json
# As gpt2_finetune, but only adapters learn: 1% of the weights, in less time and memory.
extends: gpt2_finetune
model:
  lora: {rank: 8, alpha: 16}
optimizer:
  learning_rate: 1.5e-3  # adapters start at zero and have far to go
  weight_decay: 0
