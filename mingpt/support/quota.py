"""A container's limit on processor time. This module does not import torch."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """In a container, the cores that are in sight can be many more than its quota pays for."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2 and v1
        with suppress(OSError, ValueError):  # without a limit, the quota is "max" or -1
            quota, period = map(
                int, " ".join((CGROUP / f).read_text("ascii") for f in files).split()
            )
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


def fit_threads_to_quota() -> None:
    """For the command, before it imports torch. A number of threads that the user has set stays."""
    physical = psutil.cpu_count(logical=False) or 1  # what PyTorch takes by default
    if usable_cores() < physical and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        os.environ["OMP_NUM_THREADS"] = str(usable_cores())
