"""Which device and precision to compute with, and whether the work fits there."""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor, nn

from mingpt.errors import UserError
from mingpt.hardware import cuda, processor
from mingpt.hardware.ranks import count_ranks
from mingpt.support.terminal import note

# Below this many parameters, converting to bfloat16 takes a CPU longer than it saves.
MIN_PARAMETERS_FOR_CPU_BFLOAT16 = 250_000
# Dense bfloat16 FLOP/s from NVIDIA's data sheets, by whole words of the card's name.
PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "A100": 312e12}


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def peak_flops(device: torch.device) -> float | None:
    card = card_name(device)
    if "MIG" in card:  # a slice of a card
        return None
    return next(
        (peak for name, peak in PEAK_FLOPS.items() if re.search(rf"\b{name}\b", card)), None
    )


def choose_device(name: str = "auto") -> torch.device:
    """The device that a name stands for. PyTorch's own settings are left as they are."""
    usable = _usable_devices()
    if name == "auto":
        name = usable[0]
        if count_ranks() > 1:  # all ranks need the same kind of device, and MPS has no collectives
            name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and (cause := cuda.why_unusable()):
            _note_once(f"The GPU is not used. {cause}")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name not in usable:
        index = name.removeprefix("cuda:")
        cause = cuda.why_unusable(int(index)) if index.isdigit() else ""
        advice = f"Use auto or {' or '.join(usable)}. {cause}".strip()
        raise UserError(f"There is no device '{name}' to use here. {advice}")
    return torch.device(name)


def _usable_devices() -> list[str]:
    """The fastest comes first."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [f"cuda:{index}" for index in range(count) if cuda.has_kernels(index)]
    return [*cards, *(["mps"] if torch.mps.is_available() else []), "cpu"]


@cache
def _note_once(message: str) -> None:
    note(message)


def choose_precision(name: str, device: torch.device, parameters: int) -> str:
    """The precision to train in."""
    if name != "auto":
        return name
    if device.type == "cuda":
        with torch.cuda.device(device):
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bfloat16" if has_bfloat16 else "float16"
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
