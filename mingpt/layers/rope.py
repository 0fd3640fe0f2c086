"""Rotary position embeddings (RoPE), in place of a table of positions."""

import math

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.layers.kv_cache import KVCache
from mingpt.layers.position_ids import positions


class RoPE(nn.Module):
    """Rotates channels i and i + D/2 of q and k by an angle that grows with the position.

    The product q·k then depends on how far apart the two are, and not on where they stand.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, q: Tensor, k: Tensor, cache: KVCache | None) -> tuple[Tensor, Tensor]:
        _, _, T, D = q.shape

        def compute() -> tuple[Tensor, Tensor]:
            frequencies = rope_frequencies(self.config, D, q.device)  # [D/2]
            angles = positions(q[:, 0], cache)[:, None, :, None] * frequencies  # [B, 1, T, D/2]
            cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
            return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

        cos, sin = cache.shared(("rope", T, D, id(self.config)), compute) if cache else compute()
        return q * cos + q.roll(D // 2, dims=-1) * sin, k * cos + k.roll(D // 2, dims=-1) * sin


def rope_frequencies(config: ModelConfig, size: int, device: torch.device | None = None) -> Tensor:
    """The angle by which each pair of a head's channels turns from one position to the next."""
    frequencies = config.rope_base ** -(torch.arange(0, size, 2, device=device) / size)
    if scaling := config.rope_scaling:
        turns = frequencies * scaling.original_block_size / (2 * math.pi)
        low, high = scaling.low_freq_factor, scaling.high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (frequencies / scaling.factor).lerp(frequencies, kept)
    return frequencies
