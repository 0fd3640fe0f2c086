# yaml-language-server: $schema=config.schema.json
data: {source: names, format: lines}
model: {block_size: 16, n_layer: 2, n_embd: 64, arch: modern}
