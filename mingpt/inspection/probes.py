"""Hooks that watch a model for a while and then leave no mark."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from mingpt.hardware.kernels import explicit_attention
from mingpt.hardware.runtime import evaluating
from mingpt.layers.block_variants import BLOCK_VARIANTS
from mingpt.model import GPT, AttentionCore, Block


def attention_cores(model: nn.Module) -> list[AttentionCore]:
    return [module for module in model.modules() if isinstance(module, AttentionCore)]


def attention_layers(model: nn.Module) -> list[int]:
    """The number of the block that each attention is in. In a hybrid, some blocks have none."""
    numbers = {part: n for n, block in enumerate(blocks_of(model)) for part in block.modules()}
    return [numbers.get(core, place) for place, core in enumerate(attention_cores(model))]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, GPT):
        return list(model.h)
    return [module for module in model.modules() if isinstance(module, (Block, *BLOCK_VARIANTS))]


@contextmanager
def outputs_of(modules: list[nn.Module]) -> Iterator[list[Tensor]]:
    """A list that fills with what these modules return, in the order in which they run."""
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda _, __, y: outputs.append(y)))
        yield outputs


def attention_weights(model: nn.Module, ids: Tensor) -> list[Tensor]:
    """[B, H, T, T] for each layer."""
    softmaxes: list[nn.Module] = [core.softmax for core in attention_cores(model)]
    with evaluating(model), explicit_attention(model), outputs_of(softmaxes) as weights:
        model(ids, None)
    return weights
