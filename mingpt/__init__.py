"""Train, watch and understand a GPT. These names import torch only when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mingpt.api import load
    from mingpt.experiment import resume, train
    from mingpt.language_model import LanguageModel

__all__ = ["LanguageModel", "load", "resume", "train"]

_HOMES = {
    "LanguageModel": "mingpt.language_model",
    "load": "mingpt.api",
    "resume": "mingpt.experiment",
    "train": "mingpt.experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mingpt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
