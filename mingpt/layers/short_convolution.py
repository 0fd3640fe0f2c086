"""LFM2's gated short convolution, which takes the place of attention in some blocks of a hybrid."""

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.layers.kv_cache import KVCache
from mingpt.layers.position_ids import delayed

TAPS = 3  # a position, and the two before it


class ShortConvolution(nn.Module):
    """Mixes each channel with the same channel of the last few positions, between two gates."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        C = config.n_embd
        self.c_in = nn.Linear(C, 3 * C, config.bias)
        # [TAPS, C], oldest position first. It is kept flat, so the optimiser treats it as a gain.
        self.taps = nn.Parameter(torch.empty(TAPS * C))
        nn.init.normal_(self.taps, std=TAPS**-0.5)
        self.c_proj = nn.Linear(C, C, config.bias)
        self.dropout = nn.Dropout(config.dropout)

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
