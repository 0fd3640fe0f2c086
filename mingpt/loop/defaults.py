"""The optimiser's settings that depend on the model or on the length of the run."""

from statistics import median

from torch import nn

from mingpt.config import Config, OptimizerConfig, usercode
from mingpt.errors import UserError
from mingpt.support.terminal import note


def with_defaults(config: Config, model: nn.Module) -> Config:
    """Fill in what the config leaves open. What it spells out stays."""
    if config.optimizer.class_:
        config = _for_own_optimizer(config)
    if "warmup_iters" not in config.optimizer.model_fields_set:
        config = with_fitting_warmup(config)
    if config.optimizer.learning_rate is None:
        config = config.with_values("optimizer", learning_rate=_peak_rate(model, config))
    return config


def with_fitting_warmup(config: Config) -> Config:
    """A recipe that is cut short would otherwise spend most of its steps warming up."""
    optimizer = config.optimizer
    steps = max(config.trainer.max_iters, optimizer.decay_iters or 0)
    if optimizer.has_own_schedule:
        return config.with_values("optimizer", warmup_iters=0)
    if 2 * optimizer.warmup_iters <= steps:
        return config
    note(
        f"The warm-up is shortened from {optimizer.warmup_iters} steps to {steps // 5} of {steps}."
    )
    return config.with_values("optimizer", warmup_iters=steps // 5)


def _peak_rate(model: nn.Module, config: Config) -> float:
    if config.model.init_from:
        rate = 1e-3 if config.model.lora else 1e-4
    else:  # a wider layer sums more updates into each output
        widths = [min(p.shape) for p in model.parameters() if p.dim() == 2]
        rate = min(5e-3, 0.3 / median(widths or [1]))
    return float(f"{rate / 5 if config.optimizer.name == 'lion' else rate:.2g}")


def _for_own_optimizer(config: Config) -> Config:
    """The rate and the decay reach it through the parameter groups, which would hide its `args`."""
    optimizer, own = config.optimizer, config.optimizer.class_
    assert own
    if "weight_decay" not in optimizer.model_fields_set:
        # The default suits AdamW. SGD and Adam add it to the gradient, where it is far too strong.
        config = config.with_values("optimizer", weight_decay=0.0)
    for key, argument in {"learning_rate": "lr", "weight_decay": "weight_decay"}.items():
        if argument in own.args:
            raise UserError(f"Write optimizer.{key} in place of optimizer.class.args.{argument}.")
    for key, unused in {"weight_decay": 0.0, "betas": OptimizerConfig().betas}.items():
        if getattr(config.optimizer, key) != unused and not usercode.takes(own, key):
            raise UserError(f"{own.path} takes no {key}, so optimizer.{key} would have no effect.")
    return config
