"""The processes of a torchrun launch. With one process, every method here does nothing."""

import atexit
import os
import socket
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor, distributed, nn
from torch.distributed.rendezvous import rendezvous

T = TypeVar("T")


def count_ranks() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


class Ranks:
    def __init__(self, device: torch.device) -> None:
        self.count = count_ranks()
        self.index = int(os.environ.get("RANK", 0))
        self.is_first = self.index == 0
        if self.count > 1:
            _connect(device)

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model with its gradients averaged over the ranks, during the backward pass."""
        if self.count == 1:
            return model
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


@cache
def _connect(device: torch.device) -> None:
    if distributed.is_initialized():
        return
    store, rank, count = next(rendezvous("env://"))
    # torchrun's store outlives a restart, with the dead workers' addresses in it. Only on one
    # machine do all ranks count the restarts alike.
    if os.environ.get("LOCAL_WORLD_SIZE") == str(count):
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = distributed.PrefixStore(f"attempt {attempt}", store)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count)
    atexit.register(distributed.destroy_process_group)


def launch_id() -> str | None:
    """Names this torchrun launch, and stays the same when it restarts its workers."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    agent = psutil.Process(os.getppid())
    return f"{socket.gethostname()} {agent.pid} {agent.create_time():.0f}"
