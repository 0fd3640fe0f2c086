"""RMSNorm for training on a CPU, where PyTorch's gradient of it takes a dozen passes over x."""

from typing import Any

import torch
from torch import Tensor, nn


class FastRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if not self.kernel_for(x):
            return super().forward(x)
        return FusedRMSNorm.apply(x, self.weight, self.eps)  # type: ignore[no-untyped-call]

    def kernel_for(self, x: Tensor) -> str | None:
        is_suited = x.requires_grad and x.is_cpu and x.dtype == torch.float32
        is_usual = self.weight is not None and self.weight.dim() == 1 and self.eps is not None
        is_used = is_suited and is_usual and not torch.compiler.is_compiling()
        return "fused RMSNorm" if is_used else None


class FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = length.square_().div_(len(gain)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm's kernel at a mean of zero, and then without the gradient through that mean."""
        x, gain, scale = ctx.saved_tensors
        grad, scale = grad.contiguous(), scale.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        x_grad, gain_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, gain.shape, torch.zeros_like(scale), scale, gain, None, wanted
        )
        return x_grad.add_((grad @ gain)[..., None] * scale / len(gain)), gain_grad, None
