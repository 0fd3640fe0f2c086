"""Blocks that are wired differently from the plain one, made from its parts."""

from torch import nn

from mingpt.config import ModelConfig
from mingpt.layers.hybrid_start import start_hybrid
from mingpt.layers.short_convolution import ConvolutionBlock
from mingpt.layers.token_shift import TokenShiftBlock

BLOCK_VARIANTS = (ConvolutionBlock, TokenShiftBlock)


def rewire_blocks(model: nn.Module, config: ModelConfig, plain: type[nn.Module]) -> None:
    """Replace the model's `plain` blocks by the variants that the config asks for, if any."""
    blocks = [(name, module) for name, module in model.named_modules() if type(module) is plain]
    for index, (name, block) in enumerate(blocks):
        if not config.has_attention(index):
            model.set_submodule(name, ConvolutionBlock(block, config))
        elif config.token_shift:
            model.set_submodule(name, TokenShiftBlock(block, config))
    if "c" in config.layer_pattern:
        start_hybrid(model, config)
