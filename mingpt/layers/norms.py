"""LayerNorm, or RMSNorm, which scales in the same way but does not subtract the mean."""

from torch import nn

from mingpt.config import ModelConfig


def make_norm(config: ModelConfig, width: int | None = None) -> nn.Module:
    width = width or config.n_embd
    if config.norm == "rmsnorm":
        return nn.RMSNorm(width, config.norm_eps, config.norm_gain)
    return nn.LayerNorm(width, config.norm_eps, config.norm_gain, config.bias)
