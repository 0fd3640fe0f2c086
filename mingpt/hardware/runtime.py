"""A device and a precision, and what computing on them takes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mingpt.hardware.devices import card_name, peak_flops

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str = "float32"

    def __str__(self) -> str:
        threads = torch.get_num_threads()
        name = f"cpu ({threads} thread{'s' if threads > 1 else ''})"
        if self.device.type != "cpu":
            name = f"{self.device} {card_name(self.device)}".strip()
        return f"{name}, {self.precision}"

    @property
    def peak_flops(self) -> float | None:
        return peak_flops(self.device) if self.precision in DTYPES else None

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = DTYPES.get(self.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def for_scoring(self) -> "Runtime":
        """A CPU scores in float32, so that a run's figures are those of `mingpt eval`."""
        return Runtime(self.device) if self.device.type == "cpu" else self

    def to_device(self, tensor: Tensor) -> Tensor:
        """From pinned memory the copy is only queued, so the host runs on, ahead of the GPU."""
        if self.device.type == "cuda":
            return tensor.contiguous().pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):  # it need not be the current one
                torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients, and afterwards the model is as it was."""
    was_training = model.training
    try:
        if was_training:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        if was_training:
            model.train()
