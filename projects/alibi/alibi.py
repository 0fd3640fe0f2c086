"""ALiBi (Press, Smith and Lewis, 2021): no position embeddings, but a penalty on distant keys."""

import torch
from torch import Tensor

from mingpt.config import ModelConfig
from mingpt.layers import KVCache, distances
from mingpt.model import CausalSelfAttention


class ALiBi(CausalSelfAttention):
    """Each head subtracts its own slope times the distance from every score."""

    slopes: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        H = config.n_head
        slopes = 2 ** (-8 * torch.arange(1, H + 1) / H)  # for 8 heads: 1/2, 1/4, ... 1/256
        self.register_buffer("slopes", slopes[:, None, None], persistent=False)  # [H, 1, 1]

    def score_bias(self, x: Tensor, cache: KVCache | None) -> Tensor:
        penalty = self.slopes * distances(x, cache)  # [B, H, T, S]
        return super().score_bias(x, cache) - penalty
