"""A frozen layer and its adapter as one operation, which adds their results as it makes them."""

from typing import Any

import torch
from torch import Tensor

from mingpt.hardware.kernels.hooks import has_hooks
from mingpt.hardware.kernels.linear import linear
from mingpt.layers.lora import LoRALinear


class FusedLoRALinear(LoRALinear):
    def forward(self, x: Tensor) -> Tensor:
        if not self.kernel_for(x):
            return super().forward(x)
        a, b = self.lora_a.weight * self.scale, self.lora_b.weight
        y = FusedLoRA.apply(x.flatten(0, -2), self.base.weight, self.base.bias, a, b)  # type: ignore[no-untyped-call]
        return y.unflatten(0, x.shape[:-1])

    def kernel_for(self, x: Tensor) -> str | None:
        is_suited = x.is_cpu and not torch.is_autocast_enabled("cpu") and x.dim() > 1
        is_frozen = not any(parameter.requires_grad for parameter in self.base.parameters())
        is_watched = any(map(has_hooks, self.children())) or torch.compiler.is_compiling()
        return "fused LoRA" if is_suited and is_frozen and not is_watched else None


class FusedLoRA(torch.autograd.Function):
    """x Wᵀ + bias + x Aᵀ Bᵀ"""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor
    ) -> Tensor:
        inner = x @ a.T  # [B·T, rank]
        ctx.save_for_backward(x, weight, a, b, inner)
        return linear(x, weight, bias).addmm_(inner, b.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, inner = ctx.saved_tensors
        inner_grad, x_grad = grad @ b, None
        if ctx.needs_input_grad[0]:
            x_grad = linear(grad, weight.T).addmm_(inner_grad, a)
        # A product is several times as fast if its thin side comes first.
        return x_grad, None, None, inner_grad.T @ x, (inner.T @ grad).T
