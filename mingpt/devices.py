"""Which device and precision to compute with, and whether the work fits there."""

import math
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from mingpt import kernels
from mingpt.errors import UserError
from mingpt.terminal import scaled

# Below this many parameters, converting to bfloat16 takes a CPU longer than it saves.
MIN_PARAMETERS_FOR_CPU_BFLOAT16 = 250_000
# Dense bfloat16 FLOP/s from NVIDIA's data sheets, by a part of the card's name.
PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "A100": 312e12}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str = "float32"

    def __str__(self) -> str:
        threads = torch.get_num_threads()
        name = f"cpu ({threads} thread{'s' if threads > 1 else ''})"
        if self.device.type != "cpu":
            name = f"{self.device} {self.card}".strip()
        return f"{name}, {self.precision}"

    @property
    def card(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""

    @property
    def peak_flops(self) -> float | None:
        known = (flops for name, flops in PEAK_FLOPS.items() if name in self.card)
        return next(known, None) if self.precision in DTYPES else None

    def autocast(self) -> torch.autocast:
        dtype = DTYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def for_scoring(self) -> "Runtime":
        """A CPU scores in float32, so that a run's figures are those of `mingpt eval`."""
        return Runtime(self.device) if self.device.type == "cpu" else self

    def put(self, tensor: Tensor) -> Tensor:
        """From pinned memory the copy is only queued, so the host runs on, ahead of the GPU."""
        if self.device.type == "cuda":
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()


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
    is_worth_it = kernels.HAS_BFLOAT16 and parameters >= MIN_PARAMETERS_FOR_CPU_BFLOAT16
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


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    container_limit = Path("/sys/fs/cgroup/memory.max")
    limit = container_limit.read_text("ascii").strip() if container_limit.exists() else ""
    return min(psutil.virtual_memory().total, int(limit) if limit.isdigit() else sys.maxsize)


def require_memory(needed: float, device: torch.device, what: str, advice: str) -> None:
    """Refuse at once what the system would otherwise kill later, without a word."""
    if needed > total_memory(device):
        raise UserError(
            f"{what} needs at least {scaled(needed, 'B')} of memory, and {device} has "
            f"{scaled(total_memory(device), 'B')}. {advice}"
        )


@contextmanager
def explaining_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"Out of memory. {advice}") from error
        raise
