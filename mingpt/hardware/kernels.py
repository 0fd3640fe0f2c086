"""The model's layers on the fastest kernel that is safe on this processor.

Each computes what its namesake in `torch.nn` does, and the tests hold it to that. The choice
depends on the processor and the shapes alone, never on a timing, so runs repeat bit for bit.
"""

import ctypes
import platform
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.hardware.processor import ONEDNN_BEATS_MKL

MIN_ONEDNN_PRODUCTS = 2**23  # below this, the call costs more than it saves
CUDA_ROW_MULTIPLE = 64  # tensor cores are much faster on 50,304 rows than on 50,257
LOSS_CHUNK = 2**20  # logits that stay in the cache from one pass over them to the next
MAX_EXPLICIT_POSITIONS = 512  # beyond this, [T, T] weights take too much memory


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse a step's tensors. Handed back to the system, each page faults again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the numbers of these options in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)  # the most that old versions take


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad = weight_grad = bias_grad = None
        rows = grad.flatten(0, -2).contiguous()  # [B·T, out]
        if ctx.needs_input_grad[0]:
            x_grad = onednn_linear(rows, weight.T).view(*grad.shape[:-1], -1)
        if ctx.needs_input_grad[1]:
            x = x.flatten(0, -2).contiguous()  # [B·T, in]
            # The first operand is copied, so the narrower one goes there.
            is_wide = rows.shape[1] > x.shape[1]
            weight_grad = onednn_linear(x.T, rows.T).T if is_wide else onednn_linear(rows.T, x.T)
        if ctx.needs_input_grad[2]:
            bias_grad = rows.sum(0)
        return x_grad, weight_grad, bias_grad


def padded_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The padding lives inside this call, so no padding id is ever saved, scored or sampled."""
    rows = len(weight)
    return F.linear(x, F.pad(weight, (0, 0, 0, -rows % CUDA_ROW_MULTIPLE)))[..., :rows]


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        ONEDNN_BEATS_MKL
        and _is_eager_cpu(x)
        and x.numel() * weight.shape[0] >= MIN_ONEDNN_PRODUCTS
        and x.dim() > 1
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    ):
        return OneDNNLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    is_cuda_training = x.is_cuda and torch.is_grad_enabled()
    if is_cuda_training and bias is None and weight.shape[0] % CUDA_ROW_MULTIPLE:
        return padded_linear(x, weight)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Dropout(nn.Dropout):
    """On a CPU, dropout waits for its random numbers. Here one draw serves four elements."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        if not _is_eager_cpu(x):
            return F.dropout(x, self.p)
        bits = np.random.SFC64(int(torch.randint(2**62, ())))  # so torch's seed still decides
        draws = bits.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        is_kept = torch.from_numpy((draws >= int(self.p * 2**16)).view(np.uint8)).view(x.shape)
        return (x * is_kept.to(x.dtype)).mul_(1 / (1 - self.p))


class ChunkedCrossEntropy(torch.autograd.Function):
    """Works through the logits a few rows at a time, where PyTorch makes four copies of them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
        ctx.save_for_backward(logits, targets)
        ctx.ignored, ctx.rows = ignored, max(1, LOSS_CHUNK // logits.shape[1])
        chunks = zip(logits.split(ctx.rows), targets.split(ctx.rows), strict=True)
        sums = [
            F.cross_entropy(z.float(), y, ignore_index=ignored, reduction="sum") for z, y in chunks
        ]
        return torch.stack(sums).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, targets = ctx.saved_tensors
        result = torch.empty_like(logits)
        for z, y, out in zip(*(t.split(ctx.rows) for t in (logits, targets, result)), strict=True):
            slopes = z.float().softmax(-1)  # p, less 1 at the target
            slopes[torch.arange(len(y)), y] -= 1
            out.copy_(slopes.mul_(grad * (y != ctx.ignored)[:, None]))
        return result, None, None


def summed_cross_entropy(logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
    if _is_eager_cpu(logits) and logits.numel() > 4 * LOSS_CHUNK:
        return ChunkedCrossEntropy.apply(logits, targets, ignored)  # type: ignore[no-untyped-call]
    return F.cross_entropy(logits, targets, ignore_index=ignored, reduction="sum")


def fused_attention_pays(q: Tensor, dropout: float) -> bool:
    """On a CPU, training in 16 bits or with dropout is faster on the written-out maths."""
    if not _is_eager_cpu(q) or not q.requires_grad:
        return True
    return not dropout and (q.dtype == torch.float32 or q.shape[2] > MAX_EXPLICIT_POSITIONS)
