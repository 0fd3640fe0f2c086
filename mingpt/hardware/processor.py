"""What this processor, and this build of PyTorch, can do."""

from typing import Any

import torch

CPU: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
HAS_ONEDNN = torch.backends.mkldnn.is_available() and bool(CPU.get("avx2"))
HAS_BFLOAT16 = HAS_ONEDNN and bool(CPU.get("avx512_bf16"))
# MKL, PyTorch's default for float32, leaves AMD's AVX-512 units idle. oneDNN uses them.
ONEDNN_BEATS_MKL = HAS_ONEDNN and bool(CPU.get("avx512_f")) and "AMD" in CPU.get("cpu_name", "")
