"""Counting floating-point operations: two for each multiply-add of a matrix product."""

from torch import Tensor, nn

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


def flops_of(layer: nn.Module, output: Tensor) -> int:
    """What one of PyTorch's layers took to compute `output`. Zero for any other module."""
    if isinstance(layer, nn.Linear | nn.Conv1d):
        return 2 * output.numel() * layer.weight[0].numel()
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        matrices = sum(weight.numel() for weight in layer.parameters() if weight.dim() == 2)
        return 2 * output[..., 0].numel() * matrices
    return 0
