"""Building a model without the cost of its first weights."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mingpt.config import ModelConfig
from mingpt.hardware.devices import count_parameters
from mingpt.model import GPT


class SkipInitialisation(TorchFunctionMode):
    """Inside this, `nn.init` draws no random numbers: for weights that are about to be loaded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_init = getattr(func, "__module__", "") == "torch.nn.init"
        return kwargs["tensor"] if is_init else func(*args, **kwargs or {})


def skeleton(config: ModelConfig) -> GPT:
    """A GPT whose weights have names and shapes, but take no memory."""
    with torch.device("meta"), SkipInitialisation():
        return GPT(config)


def size_of(config: ModelConfig) -> int:
    return count_parameters(skeleton(config))
