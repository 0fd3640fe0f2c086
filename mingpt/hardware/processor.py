"""What this processor, and this build of PyTorch, can do."""

import ctypes
import platform
from typing import Any

import torch


def has_operators(namespace: str, *names: str) -> bool:
    """Some fast kernels are private to PyTorch, so any release of it may lack them."""
    return all(hasattr(getattr(torch.ops, namespace), name) for name in names)


CPU: dict[str, Any] = dict(getattr(torch.cpu, "get_capabilities", dict)())
HAS_AVX2 = bool(CPU.get("avx2"))
HAS_BFLOAT16 = torch.backends.mkldnn.is_available() and bool(CPU.get("avx512_bf16"))
HAS_ONEDNN = HAS_AVX2 and has_operators("mkldnn", "_linear_pointwise", "_reorder_linear_weight")
HAS_FBGEMM = (
    HAS_AVX2
    and "fbgemm" in torch.backends.quantized.supported_engines
    and has_operators("quantized", "linear_prepack_fp16", "linear_dynamic_fp16")
)
HAS_INT8_PRODUCT = HAS_AVX2 and has_operators("aten", "_weight_int8pack_mm")
# On AMD's processors MKL, PyTorch's default for float32, multiplies a few rows on one core alone.
# It also leaves their AVX-512 units idle, which oneDNN uses.
IS_AMD = "AMD" in CPU.get("cpu_name", "")
ONEDNN_BEATS_MKL = HAS_ONEDNN and bool(CPU.get("avx512_f")) and IS_AMD


def keep_freed_memory(enabled: bool) -> None:
    """Have glibc keep a step's memory for the next step, instead of faulting each page in again.

    Switched off, its thresholds are those that it reaches by itself once tensors are large.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the numbers of these options in malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30 if enabled else 2**26)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
