# yaml-language-server: $schema=config.schema.json
data:
  source: tinyshakespeare
model:
  arch: gpt2
  n_layer: 2
  block_size: 64
