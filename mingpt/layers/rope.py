"""Rotary position embeddings (RoPE), in place of a table of positions."""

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
        self.base = config.rope_base

    def forward(self, q: Tensor, k: Tensor, cache: KVCache | None) -> tuple[Tensor, Tensor]:
        _, _, T, D = q.shape

        def compute() -> tuple[Tensor, Tensor]:
            frequencies = self.base ** -(torch.arange(0, D, 2, device=q.device) / D)  # [D/2]
            angles = positions(q[:, 0], cache)[:, None, :, None] * frequencies  # [B, 1, T, D/2]
            cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
            return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

        cos, sin = cache.shared(("rope", T, D, self.base), compute) if cache else compute()
        return q * cos + q.roll(D // 2, dims=-1) * sin, k * cos + k.roll(D // 2, dims=-1) * sin
