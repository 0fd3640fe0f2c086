"""Activation checkpointing: keep only each block's input, and run it again for its gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mingpt.support.randomness import generators_preserved, remember_generators


class Recomputed(nn.Module):
    """Comes before a block's own class in the class that `recompute_blocks` gives it."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        if not torch.is_grad_enabled():
            return forward(x, *args, **kwargs)
        options: dict[str, Any] = {"use_reentrant": False}
        if not torch.compiler.is_compiling():
            # Dropout must draw the same mask again. PyTorch sees to that on CUDA, but not on MPS.
            replay = _replaying(x.device, remember_generators(x.device))
            options |= {"preserve_rng_state": False, "context_fn": lambda: (nullcontext(), replay)}
        return checkpoint(forward, x, *args, **kwargs, **options)


def recompute_blocks(model: nn.Module, enabled: bool) -> None:
    """A block is any member of a ModuleList."""
    for blocks in model.modules():
        if isinstance(blocks, nn.ModuleList):
            for block in blocks:
                own: Any = (
                    type(block).__bases__[1] if isinstance(block, Recomputed) else type(block)
                )
                if enabled != isinstance(block, Recomputed):
                    block.__class__ = type(own.__name__, (Recomputed, own), {}) if enabled else own


@contextmanager
def _replaying(device: torch.device, rewind: Callable[[], None]) -> Iterator[None]:
    with generators_preserved(device):
        rewind()
        yield
