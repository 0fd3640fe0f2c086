"""The token shift: each sublayer also reads a learned share of the previous position's input."""

import torch
from torch import Tensor, nn

from mingpt.config import ModelConfig
from mingpt.layers.kv_cache import KVCache
from mingpt.layers.position_ids import delayed


class TokenShift(nn.Module):
    """Attention takes many steps to learn to look one position back. This does so at once."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.full([config.n_embd], 0.3))

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        (previous,) = delayed(x, 1, cache, self)  # [B, T, C]
        return x + self.share.to(x.dtype) * previous


class TokenShiftBlock(nn.Module):
    """The parts of a Block, with a token shift after each norm."""

    def __init__(self, block: nn.Module, config: ModelConfig) -> None:
        super().__init__()
        ln_1, attn, ln_2, mlp = block.children()
        self.ln_1, self.shift_1, self.attn = ln_1, TokenShift(config), attn
        self.ln_2, self.shift_2, self.mlp = ln_2, TokenShift(config), mlp

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        x = x + self.attn(self.shift_1(self.ln_1(x), cache), cache)
        return x + self.mlp(self.shift_2(self.ln_2(x), cache))
