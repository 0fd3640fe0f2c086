"""Dropout for a CPU, where most of its time goes into drawing random numbers."""

import numpy as np
import torch
from torch import Tensor, nn


class FastDropout(nn.Dropout):
    """Each 64-bit draw serves four elements."""

    def kernel_for(self, x: Tensor) -> str | None:
        is_suited = self.training and 0 < self.p < 1 and x.is_cpu
        return "fast dropout" if is_suited and not torch.compiler.is_compiling() else None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        if not self.kernel_for(x):
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, ())))  # so torch's seed still decides
        draws = bits.random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        is_kept = torch.from_numpy((draws >= int(self.p * 2**16)).view(np.uint8)).view(x.shape)
        return (x * is_kept.to(x.dtype)).mul_(1 / (1 - self.p))
