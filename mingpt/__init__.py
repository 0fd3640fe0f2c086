"""Train, watch and understand a GPT. `load` and `train` import torch when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mingpt.api import load
    from mingpt.experiment import resume, train

__all__ = ["load", "resume", "train"]

_HOMES = {"load": "mingpt.api", "resume": "mingpt.experiment", "train": "mingpt.experiment"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mingpt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
