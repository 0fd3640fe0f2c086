"""The optimiser: AdamW's parameter groups, and the learning rate of each step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from mingpt.config import Config, OptimizerConfig, usercode
from mingpt.errors import UserError
from mingpt.loop.update_rules import Lion, Muon

ROLES = ("matrix", "embedding", "head", "vector")  # a vector is a bias, or the gain of a norm


def parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    """One group for each role. Weight decay is for the matrices of linear layers only."""
    peak_rate = config.learning_rate or 0.0  # a Trainer has filled this in
    members: dict[Any, dict[str, nn.Parameter]] = {role: {} for role in ROLES}
    for name, parameter in model.named_parameters():  # a tied matrix comes once, as an embedding
        if parameter.requires_grad:
            members[role_of(name, model)][name] = parameter
    return [
        {
            "role": role,
            "names": list(parameters),
            "params": list(parameters.values()),
            "weight_decay": config.weight_decay if role in ("matrix", "head") else 0.0,
            "lr": peak_rate * config.lr_scale.get(role, 1.0),
        }
        for role, parameters in members.items()
        if parameters
    ]


def role_of(name: str, model: nn.Module) -> str:
    layer = name.rpartition(".")[0]
    if model.get_parameter(name).dim() < 2:
        return "vector"
    if isinstance(model.get_submodule(layer), nn.Embedding):
        return "embedding"
    return "head" if layer.rpartition(".")[2] in ("lm_head", "head") else "matrix"


def learning_rate_factor(step: int, max_iters: int, config: OptimizerConfig) -> float:
    """The learning rate at `step`, as a fraction of its peak. Steps count from 0."""
    if step < config.warmup_iters:  # a straight line up to the peak
        return (step + 1) / config.warmup_iters
    decay_steps = (config.decay_iters or max_iters) - config.warmup_iters
    progress = min(1.0, (step - config.warmup_iters) / max(1, decay_steps))
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * progress)) / 2
    elif config.schedule == "linear":
        height = 1 - progress
    elif config.schedule == "wsd":  # warm-up, stable, decay
        height = min(1.0, (1 - progress) / config.decay_fraction)
    else:
        height = 1.0
    return config.min_lr_fraction + (1 - config.min_lr_fraction) * height


def make_optimizer(
    model: nn.Module, config: OptimizerConfig, precision: str = "float32"
) -> torch.optim.Optimizer:
    groups = parameter_groups(model, config)
    if config.class_:
        offered = {"lr": config.learning_rate, "betas": config.betas, "model": model}
        return usercode.construct(config.class_, groups, must_be=torch.optim.Optimizer, **offered)
    if config.name == "lion":
        return Lion(groups, config.betas)
    if config.name == "muon":
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        return Muon(groups, config.betas, config.momentum, dtype)
    return torch.optim.AdamW(groups, betas=config.betas, fused=True)


def make_schedule(config: Config) -> Callable[[int], float]:
    """From a step to its share of the peak rate."""
    if config.trainer.is_length_open:
        raise UserError("A bare Trainer needs trainer.max_iters. `mingpt.train` takes minutes.")
    schedule, max_iters = config.optimizer.schedule, config.trainer.max_iters
    if not config.optimizer.has_own_schedule:
        return lambda step: learning_rate_factor(step, max_iters, config.optimizer)
    return usercode.load_schedule(schedule, max_iters)
