"""Counting floating-point operations: two for each multiply-add of a matrix product."""

from torch import nn

from mingpt.model import GPT


def training_flops_per_token(model: nn.Module, length: int) -> int:
    """Forward, the inputs' gradient and (unless frozen) the weights'. Zero for other models."""
    if not isinstance(model, GPT):
        return 0
    matrices = [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear)]
    products = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in matrices)
    config = model.config
    layers = sum(map(config.has_attention, range(config.n_layer)))
    return products + 12 * layers * config.n_head * config.head_size * length
