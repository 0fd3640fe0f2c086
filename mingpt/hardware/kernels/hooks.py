"""A kernel that fuses several modules would skip their hooks, so it has to look for them."""

import torch
from torch import nn

KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(module: nn.Module) -> bool:
    everywhere = torch.nn.modules.module
    return any(getattr(module, kind) or getattr(everywhere, f"_global{kind}") for kind in KINDS)
