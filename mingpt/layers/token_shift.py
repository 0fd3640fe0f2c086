"""The token shift: each sublayer also reads a learned share of the previous position's input."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.config import ModelConfig
from mingpt.layers.kv_cache import KVCache


class TokenShift(nn.Module):
    """Attention takes many steps to learn to look one position back. This does so at once."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.full([config.n_embd], 0.3))

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        history = cache.update(self, x[:, None])[0][:, 0] if cache else x  # [B, S, C]
        previous = F.pad(history, (0, 0, 1, -1))  # [B, S, C], moved one position on
        if cache:
            places = cache.positions(x.shape[1], x.device)[:, :, None]
            previous = previous.take_along_dim(places, dim=1)  # [B, T, C]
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


def add_token_shifts(model: nn.Module, config: ModelConfig, block_class: type[nn.Module]) -> None:
    """If the config asks for it, replace each `block_class` in the model by a TokenShiftBlock."""
    if config.token_shift:
        for name, module in list(model.named_modules()):
            if type(module) is block_class:
                model.set_submodule(name, TokenShiftBlock(module, config))
