"""Which device and precision to compute with, and whether the work fits there."""

import math
import os
import shutil
import sys
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mingpt.errors import UserError
from mingpt.hardware import kernels, processor

# Below this many parameters, converting to bfloat16 takes a CPU longer than it saves.
MIN_PARAMETERS_FOR_CPU_BFLOAT16 = 250_000
# Dense bfloat16 FLOP/s from NVIDIA's data sheets, by a part of the card's name.
PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "A100": 312e12}


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def peak_flops(device: torch.device) -> float | None:
    return next((flops for name, flops in PEAK_FLOPS.items() if name in card_name(device)), None)


def choose_device(name: str = "auto") -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind, is_present in available.items() if is_present)
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["mps"] if available["mps"] else []), *cards]
    if name not in present:
        raise UserError(f"There is no device '{name}' here. Use auto or {' or '.join(present)}.")
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    elif device.type == "cpu":
        kernels.keep_freed_memory()
    return device


def choose_precision(name: str, device: torch.device, parameters: int) -> str:
    """The precision to train in."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    is_worth_it = processor.HAS_BFLOAT16 and parameters >= MIN_PARAMETERS_FOR_CPU_BFLOAT16
    return "bfloat16" if device.type == "cpu" and is_worth_it else "float32"


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def all_finite(tensors: Iterable[Tensor]) -> bool:
    # One NaN or infinity spoils a sum, which is much quicker than testing each number.
    return all(math.isfinite(tensor.detach().sum()) for tensor in tensors)


def require_compiler() -> None:
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    compiler = os.environ.get("CXX", usual)
    if not shutil.which(compiler):
        raise UserError(
            f"trainer.compile needs a C++ compiler, and '{compiler}' was not found. "
            "Install one, or set trainer.compile=false."
        )
