"""The processes of a torchrun launch. With one process, every method here does nothing."""

import os
import socket
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor, distributed, nn

from mingpt.hardware.process_group import connect

T = TypeVar("T")


def count_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.count = count_ranks()
        self.index = int(os.environ.get("RANK", 0))
        self.is_first = self.index == 0
        self._device = device
        if self.count > 1:
            connect(device)

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model with its gradients averaged over the ranks, during the backward pass."""
        if self.count == 1:
            return model
        # A machine that is still tokenising may take longer than the default group would wait.
        distributed.all_reduce(torch.zeros(1, device="cpu"), group=connect(self._device))
        return nn.parallel.DistributedDataParallel(model)

    def averaging(self, wrapped: Any, enabled: bool) -> AbstractContextManager[None]:
        """Gradients need only cross the network with a step's last micro-batch."""
        return nullcontext() if enabled or self.count == 1 else wrapped.no_sync()

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    def agree(self, value: T | None) -> T | None:
        """The value of the first rank that has one. It travels between CPUs, so no GPU waits."""
        if self.count == 1:
            return value
        holder = torch.tensor(self.count if value is None else self.index)
        distributed.all_reduce(holder, distributed.ReduceOp.MIN)
        if holder == self.count:
            return None
        box = [value]
        distributed.broadcast_object_list(box, int(holder), device=torch.device("cpu"))
        return box[0]


def launch_id() -> str | None:
    """Names this torchrun launch, and stays the same when it restarts its workers."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    agent = psutil.Process(os.getppid())
    return f"{socket.gethostname()} {agent.pid} {agent.create_time():.0f}"
