"""Whether the work fits in memory, and what to say when it does not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from mingpt.errors import UserError
from mingpt.support.terminal import scaled

TRAINING_ADVICE = (
    "Lower trainer.micro_batch_size: the batch then runs in parts, to the same result. If it is 1 "
    "already, choose a smaller model or fine-tune with model.lora."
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
