"""Sharing the processor with other programs.

Between two operations, OpenMP's threads spin. On a quiet machine that is fastest. Beside a busy
program, they use up their turn on the core while the thread that they wait for gets none, and a
small model runs several times slower. Fewer threads would change a run's rounding. Making them
sleep does not, so that is what happens here, for as long as the machine is busy.
"""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

SECONDS_BETWEEN_LOOKS = 0.1
# Shares of the time that our threads were ready to run, but had to wait for a core.
BUSY_ABOVE, QUIET_BELOW = 0.2, 0.08


@contextmanager
def yielding_to_busy_neighbours() -> Iterator[None]:
    if torch.get_num_threads() == 1 or not Path("/proc/self/schedstat").exists():
        yield
        return
    has_ended = threading.Event()
    watcher = threading.Thread(target=_watch, args=[has_ended], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _watch(has_ended: threading.Event) -> None:
    shares = _waiting_shares(has_ended)
    while any(share > BUSY_ABOVE for share in shares):
        with _sleeping_instead_of_spinning():
            any(share < QUIET_BELOW for share in shares)


def _waiting_shares(has_ended: threading.Event) -> Iterator[float]:
    before, then = None, 0.0
    while not has_ended.wait(SECONDS_BETWEEN_LOOKS):
        waits, now = {}, time.monotonic_ns()
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # it may just have ended
                waits[thread] = int((thread / "schedstat").read_bytes().split()[1])
        if before:
            yield sum(waits[t] - before[t] for t in waits.keys() & before.keys()) / (now - then)
        before, then = waits, now


@contextmanager
def _sleeping_instead_of_spinning() -> Iterator[None]:
    """GNU OpenMP reads OMP_WAIT_POLICY only once. But it also stops spinning whenever it has more
    threads than there are cores, so idle teams of threads switch that on and off.
    """
    release = threading.Event()

    def hold_a_team() -> None:
        torch.ones(2**17)  # large enough to be filled in parallel
        release.wait()

    teams = math.ceil((os.cpu_count() or 1) / max(1, torch.get_num_threads() - 1))
    holders = [threading.Thread(target=hold_a_team, daemon=True) for _ in range(teams)]
    for holder in holders:
        holder.start()
    try:
        yield
    finally:
        release.set()
        for holder in holders:
            holder.join()
