"""transformers keeps q, k and v, and SwiGLU's halves, in separate layers. We stack them."""

import torch
from torch import Tensor

Parts = dict[
    str, dict[str, int]
]  # each of our layers, and how many of its rows make each of theirs


def split_into_theirs(parts: Parts, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        pieces = tensor.split(list(parts[layer].values()))
        renamed |= {f"{n}.{kind}": piece for n, piece in zip(parts[layer], pieces, strict=True)}
    return renamed


def stack_into_ours(parts: Parts, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{layer}.{kind}": torch.cat([weights[f"{name}.{kind}"] for name in names])
        for layer, names in parts.items()
        for kind in ("weight", "bias")
        if all(f"{name}.{kind}" in weights for name in names)
    }
