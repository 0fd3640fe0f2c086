"""How the workers of a torchrun launch find each other, and how they part."""

# A torch that was built without `distributed` lacks the types that the annotations name.
from __future__ import annotations

import atexit
import os
import socket
import time
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

import psutil
import torch
from torch import distributed

from mingpt.errors import RunFailed, UserError
from mingpt.support.terminal import note

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

TIMEOUT_FOR_PREPARING_DATA = timedelta(days=1)


@cache
def connect(device: torch.device) -> distributed.ProcessGroup:
    """Start the default group. Return a second one, in which to wait for ranks that are slow."""
    if not distributed.is_available():
        raise UserError(
            "This PyTorch was built without torch.distributed. Train on one process, "
            "or install a build that has it."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL works on the current device
    if not distributed.is_initialized():
        _start_default_group(device)
    return distributed.new_group(backend="gloo", timeout=TIMEOUT_FOR_PREPARING_DATA)


def disconnect() -> None:
    """Call this only after success. With NCCL it blocks while another rank is in a collective."""
    connect.cache_clear()
    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def _start_default_group(device: torch.device) -> None:
    from torch.distributed.rendezvous import rendezvous

    store, rank, count = next(rendezvous("env://"))
    # torchrun's store outlives a restart, with the dead workers' addresses in it.
    attempt = agree_on_attempt(store, rank, count)
    store = distributed.PrefixStore(f"attempt {attempt}", store)  # type: ignore[attr-defined]
    if os.environ.get("LOCAL_WORLD_SIZE") != str(count):
        choose_interface(store, rank, count)
        if "MINGPT_CACHE_DIR" not in os.environ:
            note("To tokenise once for all machines, set MINGPT_CACHE_DIR to a shared folder.")
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count)
    if backend == "gloo":  # exit handlers also run after a failure, when NCCL would block
        atexit.register(disconnect)


def agree_on_attempt(store: Store, rank: int, count: int) -> int:
    """A number that the living workers share, and that no earlier workers had.

    Each machine counts its restarts differently, and any fixed key may hold an old answer. So
    a worker draws a new ticket, and rank 0 answers tickets until all the others have joined.
    """
    if rank > 0:
        ticket = store.add("tickets", 1)
        attempt = int(store.get(f"answer {ticket}"))
        store.add(f"joined {attempt}", 1)
        return attempt

    attempt, answered = store.add("attempts", 1), 0
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while (joined := 1 + store.add(f"joined {attempt}", 0)) < count:
        if time.monotonic() > deadline:
            raise RunFailed(f"Only {joined} of {count} ranks started. See the others' output.")
        while answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer {answered}", str(attempt))
        time.sleep(0.01)
    return attempt


def choose_interface(store: Store, rank: int, count: int) -> None:
    """Keep gloo off loopback, where the other machines cannot reach it.

    gloo listens at the host name's address, which Debian and Ubuntu set to 127.0.1.1. We take
    the interface that leads to the master. Its own name may mean loopback to the master too,
    so the ranks tell each other which address they know it by.
    """
    store.set(f"master for {rank}", _outside_address(os.environ["MASTER_ADDR"]))
    known = store.multi_get([f"master for {other}" for other in range(count)])
    master = next((address.decode() for address in known if address), None)
    if not master or _outside_address(socket.gethostname()) or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, int(os.environ["MASTER_PORT"])))  # finds the route, sends nothing
        own_address = probe.getsockname()[0]
    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface


def _outside_address(host: str) -> str:
    """The host's IPv4 address, or "" if it has none that another machine could use."""
    with suppress(OSError):
        if not (address := socket.gethostbyname(host)).startswith("127."):
            return address
    return ""
