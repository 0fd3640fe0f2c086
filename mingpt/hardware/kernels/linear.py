"""Linear layers on the faster of the matrix libraries at hand."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mingpt.hardware import processor

MIN_ONEDNN_PRODUCTS = 2**23  # below this, the call costs more than it saves
CUDA_ROW_MULTIPLE = 64  # tensor cores are much faster on 50,304 rows than on 50,257


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def kernel_for(self, x: Tensor) -> str | None:
        if suits_onednn(x, self.weight):
            return "oneDNN linear"
        return "padded linear" if suits_padding(x, self.weight, self.bias) else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if suits_onednn(x, weight):
        return OneDNNLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    if suits_padding(x, weight, bias):
        return padded_linear(x, weight)
    return F.linear(x, weight, bias)


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        processor.ONEDNN_BEATS_MKL
        and x.numel() * weight.shape[0] >= MIN_ONEDNN_PRODUCTS
        and x.is_cpu
        and x.dim() > 1
        and x.dtype == weight.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    )


def suits_padding(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_cuda_training = x.is_cuda and torch.is_grad_enabled()
    return is_cuda_training and bias is None and weight.shape[0] % CUDA_ROW_MULTIPLE != 0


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
