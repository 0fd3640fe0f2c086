"""The head and the loss as one operation, for a training step, which has no use for the logits.

The logits of a few positions at a time become their gradient in place, so [B, T, V] is never
stored. Positions without a target, such as padding and prompts, get no logits at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.hardware.kernels.hooks import has_hooks
from mingpt.hardware.kernels.linear import FastLinear, linear, suits_onednn
from mingpt.hardware.kernels.loss import ChunkedTokenLoss
from mingpt.model import GPT, IGNORED, TokenLoss

CHUNK_ROWS = 512  # with fewer, a large head is read from memory too often
MIN_VOCABULARY = 512  # below this, the logits are too small a part of a step


def can_fuse_head(model: nn.Module) -> bool:
    """Only if no code of the user's could see the logits: no class of their own, and no hook."""
    if type(model) is not GPT:
        return False
    head, loss = model.lm_head, model.loss
    return (
        (type(head), type(loss)) == (FastLinear, ChunkedTokenLoss)
        and head.weight.is_cpu
        and head.bias is None
        and head.out_features >= MIN_VOCABULARY
        and not any(map(has_hooks, (model, head, loss)))
    )


@contextmanager
def fused_head(model: Any) -> Iterator[None]:
    """Inside this, `model(x, y)` gives the right loss, but the head's input in place of logits."""
    head, loss = model.lm_head, model.loss
    head.__class__, loss.__class__ = _DeferredHead, _HeadAndLoss
    vars(loss)["head_weight"] = head.weight  # set as an attribute, it would become its parameter
    try:
        yield
    finally:
        head.__class__, loss.__class__ = FastLinear, ChunkedTokenLoss
        del vars(loss)["head_weight"]


class _DeferredHead(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return x


class _HeadAndLoss(TokenLoss):
    head_weight: Tensor

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:  # [B·T, C] and [B·T]
        if not (is_target := targets != IGNORED).all():
            x, targets = x[is_target], targets[is_target]
        total = LinearCrossEntropy.apply(x, self.head_weight, targets)  # type: ignore[no-untyped-call]
        return total / max(1, len(targets))


class LinearCrossEntropy(torch.autograd.Function):
    """The summed cross-entropy of x Wᵀ. Its gradients are ready when the forward pass ends."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        total, x_grad = x.new_zeros((), dtype=torch.float32), torch.empty_like(x)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        if torch.is_autocast_enabled("cpu"):
            weight = weight.to(torch.get_autocast_dtype("cpu"))  # once, for all chunks
        chunks = (tensor.split(CHUNK_ROWS) for tensor in (x, targets[:, None], x_grad))
        for rows, y, rows_grad in zip(*chunks, strict=True):
            z = linear(rows, weight).float()  # [rows, V]
            right = z.sub_(z.amax(1, keepdim=True)).gather(1, y)
            sums = z.exp_().sum(1, keepdim=True)
            total += (sums.log() - right).sum()
            # The logits' gradient is z / sums, minus 1 at the target. The division waits until
            # the other side of each product, which is far smaller.
            slopes = z.scatter_add_(1, y, -sums).to(weight.dtype)
            rows_grad.copy_(linear(slopes, weight.T) / sums)
            if weight_grad is not None:
                _add_product(weight_grad, slopes, rows / sums)
        ctx.save_for_backward(x_grad, weight_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x_grad, weight_grad = ctx.saved_tensors
        return x_grad * grad, None if weight_grad is None else weight_grad.mul_(grad), None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += aᵀ b"""
    if a.dtype == b.dtype == total.dtype and not suits_onednn(b.T, a.T):
        total.addmm_(a.T, b)
    else:
        total += linear(b.T, a.T).T
