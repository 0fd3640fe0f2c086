"""Seeding the global random number generators, and handing them back to the user as they were."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*numbers: int) -> int:
    """One 32-bit seed for each combination of numbers."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0])


def seed_everything(seed: int) -> None:
    """Seed the generators that a user's dataset or model might draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def remember_generators(device: torch.device = CPU) -> Callable[[], None]:
    """Return a function that puts the generators back into their present state."""
    torch_state, numpy_state, state = (
        torch.get_rng_state(),
        np.random.get_state(),
        random.getstate(),
    )
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    device_state = accelerator.get_rng_state(device) if accelerator else None

    def restore() -> None:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)

    return restore


@contextmanager
def generators_preserved(device: torch.device = CPU) -> Iterator[None]:
    restore = remember_generators(device)
    try:
        yield
    finally:
        restore()
