"""Hooks that watch a model for a while and then leave no mark."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from mingpt.hardware.kernels import explicit_attention
from mingpt.hardware.runtime import evaluating
from mingpt.layers.token_shift import TokenShiftBlock
from mingpt.model import GPT, AttentionCore, Block


def attention_cores(model: nn.Module) -> list[AttentionCore]:
    return [module for module in model.modules() if isinstance(module, AttentionCore)]


def blocks_of(model: nn.Module) -> list[nn.Module]:
    if isinstance(model, GPT):
        return list(model.h)
    return [module for module in model.modules() if isinstance(module, Block | TokenShiftBlock)]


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
