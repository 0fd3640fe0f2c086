"""Attention on PyTorch's fused kernel, which never stores the [T, S] weights."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mingpt.hardware.kernels.hooks import has_hooks
from mingpt.layers import repeat_shared_heads
from mingpt.model import AttentionCore

MAX_EXPLICIT_POSITIONS = 512  # beyond this, the weights take too much memory
# cuDNN's kernel is left out. It plans anew for each shape, and our batches vary in width.
CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FusedAttentionCore(AttentionCore):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        if not self.kernel_for(q):
            return super().forward(q, k, v, bias)

        dropout = self.dropout.p if self.training else 0.0
        _, H, T, _ = q.shape
        S = k.shape[2]
        # The kernel's own causal mask is only right if there are as many keys as queries.
        is_causal = T == S and not isinstance(bias, Tensor)
        mask = bias.to(q.dtype) if isinstance(bias, Tensor) else None
        if T > 1 and not is_causal:
            mask = q.new_full((T, S), -math.inf).triu(S - T + 1) + (0 if mask is None else mask)
        if q.is_cuda and not _cuda_fuses_shared_heads(q, mask):
            k, v = repeat_shared_heads(k, v, H)
        with sdpa_kernel(CUDA_BACKENDS) if q.is_cuda else nullcontext():
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=is_causal, enable_gqa=k.shape[1] < H
            )

    def kernel_for(self, q: Tensor) -> str | None:
        is_fused = is_worth_fusing(q, self.dropout.p if self.training else 0.0)
        return "fused attention" if is_fused and not has_hooks(self.softmax) else None


def is_worth_fusing(q: Tensor, dropout: float) -> bool:
    if q.is_mps:
        # Earlier kernels misread permuted q, k and v, and in 16 bits let the future leak in.
        return torch.__version__ >= "2.13"
    if not q.is_cpu or not q.requires_grad or torch.compiler.is_compiling():
        return True
    # On a CPU, training in 16 bits or with dropout is faster on the plain module.
    return not dropout and (q.dtype == torch.float32 or q.shape[2] > MAX_EXPLICIT_POSITIONS)


def _cuda_fuses_shared_heads(q: Tensor, mask: Tensor | None) -> bool:
    """Only FlashAttention does. Otherwise PyTorch falls back on storing all the weights."""
    is_ampere_or_later = torch.cuda.get_device_capability(q.device) >= (8, 0)
    return is_ampere_or_later and mask is None and q.dtype != torch.float32
