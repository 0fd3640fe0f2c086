"""Hooks that watch a model for a while and then leave no mark."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from mingpt.model import AttentionCore
from mingpt.scoring import evaluating


def attention_cores(model: nn.Module) -> list[AttentionCore]:
    return [module for module in model.modules() if isinstance(module, AttentionCore)]


@contextmanager
def explicit_attention(model: nn.Module) -> Iterator[None]:
    """A fused kernel never forms the weights, so watching them takes the written-out maths."""
    earlier = {core: core.explicit for core in attention_cores(model)}
    try:
        for core in earlier:
            core.explicit = True
        yield
    finally:
        for core, explicit in earlier.items():
            core.explicit = explicit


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
