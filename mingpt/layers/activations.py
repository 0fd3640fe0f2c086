"""The MLP's non-linearity."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.config import ModelConfig


class SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x).square()


class SwiGLU(nn.Module):
    """One half of the input gates the other, so the output is half as wide."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "relu2": SquaredReLU,
    "swiglu": SwiGLU,
}


def make_activation(config: ModelConfig) -> nn.Module:
    return ACTIVATIONS[config.activation]()
