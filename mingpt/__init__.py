"""Train, watch and understand a GPT. These names import torch only when first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mingpt.experiment.training import resume, train
    from mingpt.inference.earlier_models import history
    from mingpt.inference.language_model import LanguageModel
    from mingpt.inference.loading import load

__all__ = ["LanguageModel", "history", "load", "resume", "train"]

_HOMES = {
    "LanguageModel": "mingpt.inference.language_model",
    "history": "mingpt.inference.earlier_models",
    "load": "mingpt.inference.loading",
    "resume": "mingpt.experiment.training",
    "train": "mingpt.experiment.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mingpt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
