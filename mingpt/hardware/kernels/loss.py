"""Cross-entropy over a large vocabulary on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from mingpt.model import IGNORED, TokenLoss

CHUNK = 2**20  # logits that stay in the processor's cache from one pass over them to the next


class ChunkedTokenLoss(TokenLoss):
    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self.kernel_for(logits):
            return super().forward(logits, targets)
        total = ChunkedCrossEntropy.apply(logits, targets)  # type: ignore[no-untyped-call]
        return total / torch.count_nonzero(targets != IGNORED).clamp(min=1)

    def kernel_for(self, logits: Tensor) -> str | None:
        is_suited = logits.is_cpu and logits.numel() > 4 * CHUNK
        return "chunked cross-entropy" if is_suited and not torch.compiler.is_compiling() else None


class ChunkedCrossEntropy(torch.autograd.Function):
    """The summed loss, a few rows at a time. PyTorch would make four copies of the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.rows = max(1, CHUNK // logits.shape[1])
        chunks = zip(logits.split(ctx.rows), targets.split(ctx.rows), strict=True)
        sums = [
            F.cross_entropy(z.float(), y, ignore_index=IGNORED, reduction="sum") for z, y in chunks
        ]
        return torch.stack(sums).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, targets = ctx.saved_tensors
        result = torch.empty_like(logits)
        for z, y, out in zip(*(t.split(ctx.rows) for t in (logits, targets, result)), strict=True):
            slopes = z.float().softmax(-1)  # the gradient is p, minus 1 at the target
            slopes[torch.arange(len(y)), y] -= 1
            out.copy_(slopes.mul_(grad * (y != IGNORED)[:, None]))
        return result, None
