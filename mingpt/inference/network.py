"""A `model` section becomes a module: our GPT, with any parts of the user's own."""

import inspect
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn

from mingpt.config import Component, ModelConfig, usercode
from mingpt.errors import UserError
from mingpt.hardware.allocation import SkipInitialisation
from mingpt.layers import rewire_blocks
from mingpt.layers.kv_cache import WithoutCache
from mingpt.model import GPT, Block, CausalSelfAttention, MakeModule


def build_model(config: ModelConfig, initialise: bool = True) -> nn.Module:
    if config.class_:
        model = usercode.construct(config.class_, must_be=nn.Module, config=config)
        rewire_blocks(model, config, Block)  # in case it is made of our blocks
        return model

    attention: MakeModule = CausalSelfAttention
    if config.attention_class:
        attention = partial(_own_part, config.attention_class)
    block: MakeModule = partial(Block, attention=attention)
    if config.block_class:
        if config.attention_class and not usercode.takes(config.block_class, "attention"):
            raise UserError(
                f"To use model.attention_class, {config.block_class.path} must take `attention`."
            )
        block = partial(_own_part, config.block_class, attention=attention)
    with nullcontext() if initialise or config.has_own_code else SkipInitialisation():
        return GPT(config, block)


def _own_part(component: Component, config: ModelConfig, **offered: Any) -> nn.Module:
    part = usercode.construct(component, must_be=nn.Module, config=config, **offered)
    parameters = list(inspect.signature(part.forward).parameters.values())
    if len(parameters) == 1 and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        part.__class__ = type(type(part).__name__, (WithoutCache, type(part)), {})
    return part
