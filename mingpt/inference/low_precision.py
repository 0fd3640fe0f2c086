"""Opening a model in 16 or 8 bits, without ever holding its linear layers in float32."""

from typing import Any

import torch
from torch import Tensor, nn

from mingpt.hardware.kernels.packed import PackedLinear, pack
from mingpt.storage.checkpoint import load_weights


def load_packed(
    network: nn.Module, weights: dict[str, Tensor], device: torch.device, precision: str
) -> None:
    """Each linear layer is packed straight from the file, and then has no weight of its own."""
    weights = dict(weights)
    layers: list[Any] = [(n, m) for n, m in network.named_modules() if type(m) is nn.Linear]
    for name, layer in reversed(layers):  # the head needs the most room, so it goes first
        is_tied = f"{name}.weight" not in weights and name == "lm_head"
        own = {"weight": weights["wte.weight"]} if is_tied else {}
        own |= {
            k: weights.pop(f"{name}.{k}") for k in ("weight", "bias") if f"{name}.{k}" in weights
        }
        if is_tied:
            layer.weight = nn.Parameter(torch.empty(layer.weight.shape))
        load_weights(layer, own)
        layer.requires_grad_(False).to(device)
        layer.product = pack(name, layer.weight, layer.bias, precision)
        layer.__class__ = PackedLinear
        layer.weight = layer.bias = None
    load_weights(network, weights)
