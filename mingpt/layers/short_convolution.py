"""LFM2's gated short convolution, which takes the place of attention in some blocks of a hybrid."""

import math

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.layers.kv_cache import KVCache
from mingpt.layers.position_ids import delayed

TAPS = 3  # a position, and the two before it
EMBEDDING_OFFSET = 0.6  # in standard deviations


class ShortConvolution(nn.Module):
    """Mixes each channel with the same channel of the last few positions, between two gates."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        C = config.n_embd
        self.c_in = nn.Linear(C, 3 * C, config.bias)
        # [TAPS, C], oldest position first. It is kept flat, so the optimiser treats it as a gain.
        self.taps = nn.Parameter(torch.empty(TAPS * C))
        self.c_proj = nn.Linear(C, C, config.bias)
        self.dropout = nn.Dropout(config.dropout)
        self._init_weights(config)

    @torch.no_grad()
    def _init_weights(self, config: ModelConfig) -> None:
        """It starts with open gates, and mostly passes on the previous position.

        Attention needs just that in order to copy from its context, and a product of three random
        projections takes long to learn it. LFM2 has no biases to open the gates with, so they read
        the mean of their input, which `hybrid_start.py` makes a constant.
        """
        C = config.n_embd
        for name, layer in (("c_in", self.c_in), ("c_proj", self.c_proj)):
            nn.init.normal_(layer.weight, std=config.std_of(name))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        mean_after_norm = EMBEDDING_OFFSET / math.hypot(1, EMBEDDING_OFFSET)
        self.c_in.weight[: 2 * C].mul_(0.2).add_(1 / (C * mean_after_norm))
        for tap, std in zip(self.taps.view(TAPS, C), (0.12, 1.45, 0.12), strict=True):
            nn.init.normal_(tap, std=std)

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        gate_in, gate_out, value = self.c_in(x).chunk(3, dim=-1)  # each [B, T, C]
        z = gate_in * value
        *earlier_taps, own_tap = self.taps.to(z.dtype).view(TAPS, -1)
        y = own_tap * z
        for tap, earlier in zip(earlier_taps, delayed(z, TAPS - 1, cache, self), strict=True):
            y = y.addcmul(tap, earlier)
        return self.dropout(self.c_proj(gate_out * y))  # [B, T, C]


class ConvolutionBlock(nn.Module):
    """The parts of a Block, with a short convolution in place of its attention."""

    def __init__(self, block: nn.Module, config: ModelConfig) -> None:
        super().__init__()
        ln_1, _, ln_2, mlp = block.children()
        self.ln_1, self.conv, self.ln_2, self.mlp = ln_1, ShortConvolution(config), ln_2, mlp

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.conv(self.ln_1(x), cache)
        return x + self.mlp(self.ln_2(x))
