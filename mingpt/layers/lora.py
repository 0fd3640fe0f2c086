"""Low-rank adapters, put around a model's linear layers from outside."""

import torch
from torch import Tensor, nn

from mingpt.config import LoraConfig
from mingpt.errors import UserError


class LoRALinear(nn.Module):
    """W x + (alpha / rank) B A x, with W frozen. B starts at zero, so at first nothing changes."""

    def __init__(self, base: nn.Linear, config: LoraConfig) -> None:
        super().__init__()
        self.base = base
        self.scale = config.alpha / config.rank
        self.lora_a = nn.Linear(base.in_features, config.rank, bias=False)
        self.lora_b = nn.Linear(config.rank, base.out_features, bias=False)
        nn.init.normal_(self.lora_a.weight, std=base.in_features**-0.5)
        nn.init.zeros_(self.lora_b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora_b(self.lora_a(x) * self.scale)


def add_adapters(model: nn.Module, config: LoraConfig) -> None:
    """Freeze the model and wrap the targeted layers. The head may be tied, so it is never one."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear) and n != "lm_head"}
    for target in config.targets:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            choices = sorted({".".join(name.split(".")[-2:]) for name in layers})
            raise UserError(f"model.lora.targets: '{target}' is none of {', '.join(choices)}.")
    model.requires_grad_(False)
    for name, layer in layers.items():
        if any(f".{name}".endswith(f".{target}") for target in config.targets):
            model.set_submodule(name, LoRALinear(layer, config))


@torch.no_grad()
def merged(weights: dict[str, Tensor], config: LoraConfig) -> dict[str, Tensor]:
    """The weights of a plain model that computes the same: each W becomes W + scale · B A."""
    weights = dict(weights)
    for layer in [n.removesuffix(".lora_a.weight") for n in weights if n.endswith("lora_a.weight")]:
        a, b = weights.pop(f"{layer}.lora_a.weight"), weights.pop(f"{layer}.lora_b.weight")
        base = weights.pop(f"{layer}.base.weight")
        weights[f"{layer}.weight"] = base.addmm(b, a, alpha=config.alpha / config.rank)
        if f"{layer}.base.bias" in weights:
            weights[f"{layer}.bias"] = weights.pop(f"{layer}.base.bias")
    return weights
