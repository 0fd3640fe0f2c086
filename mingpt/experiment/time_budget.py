"""Short trials that measure this machine, for `trainer.minutes` and for `mingpt new`."""

import copy
import time
from statistics import mean

import torch
from torch import nn

from mingpt.callbacks.validation import scores_whole_split
from mingpt.config import Config, TrainerConfig
from mingpt.data.batches import fixed_subset
from mingpt.data.training_data import Data
from mingpt.evaluation import score
from mingpt.experiment.recipe import MAX_MICRO_BATCH_TOKENS, Shape
from mingpt.hardware.devices import count_parameters
from mingpt.model import GPT
from mingpt.support.randomness import generators_preserved
from mingpt.support.terminal import duration, note
from mingpt.trainer import Trainer

TRIAL_SHARE, MAX_TRIAL_SECONDS = 0.03, 5
OVERHEAD = 1.05  # logs, samples and checkpoints come on top of each step
CLOSING_SECONDS = 0.5


def with_measured_length(config: Config, model: nn.Module, data: Data, started: float) -> Config:
    """The config with the `max_iters` that ends `minutes` after `started`, on time.monotonic()."""
    settings = config.trainer
    assert settings.minutes
    budget = 60 * settings.minutes
    frozen = {id(p): p for p in model.parameters() if not p.requires_grad}  # these need no copy
    trial = copy.deepcopy(model, frozen)
    trainer = Trainer(trial, data.train, config.with_values("trainer", max_iters=2**30))
    with trainer.engine.session():
        step = OVERHEAD * seconds_per_step(trainer, min(TRIAL_SHARE * budget, MAX_TRIAL_SECONDS))
        few, before = fixed_subset(data.val, 2048), time.monotonic()
        runtime, size = trainer.runtime.for_scoring(), settings.micro_batch_size
        score(trainer.model, data.val, runtime, indices=few, batch_size=size, ranks=trainer.ranks)
        example = (time.monotonic() - before) / len(few)

    subset = len(fixed_subset(data.val, settings.eval_tokens))
    evaluation = subset * example
    step += evaluation / settings.eval_interval
    # A sample is written one token at a time, and each costs about as much as ten scored ones.
    sample = min(
        0.05 * budget, 10 * config.sample.max_new_tokens * evaluation / settings.eval_tokens
    )
    left = budget - (time.monotonic() - started) - 2 * evaluation - sample - CLOSING_SECONDS
    trained = int(left / step) * settings.batch_size
    if scores_whole_split(settings, count_parameters(model), len(data.val), subset, trained):
        left -= len(data.val) * example
    steps = trainer.ranks.agree(max(1, min(int(left / step), 2**31 - 1)))
    if left < step:
        note(f"Starting and evaluating take more than the {duration(budget)} of trainer.minutes.")
    note(f"At {1000 * step:,.0f} ms a step, trainer.minutes allows {steps:,} steps.")
    return config.with_values("trainer", max_iters=steps)


def seconds_per_step(trainer: Trainer, seconds: float) -> float:
    """Train for about this long. The first step is left out, since it sets the kernels up."""
    times: list[float] = []
    while trainer.ranks.agree(len(times) < 3 or sum(times[1:]) < seconds):
        before = time.monotonic()
        trainer.train_step()
        trainer.runtime.synchronize()
        times.append(time.monotonic() - before)
    return mean(times[max(1, len(times) // 4) :])


def flops_per_second(shape: Shape, settings: TrainerConfig, optimizer: str = "muon") -> float:
    """How fast this machine trains a hybrid of this shape, on the device that `settings` names."""
    sizes = {
        "n_layer": shape.layers,
        "n_head": shape.heads,
        "n_embd": shape.width,
        "vocab_size": shape.vocab_size,
        "block_size": shape.context,
        "mlp_ratio": shape.mlp_ratio,
    }
    rows = min(shape.step_tokens, MAX_MICRO_BATCH_TOKENS) // shape.context
    trainer = settings.model_dump(include={"device", "precision", "kernels"}) | {"batch_size": rows}
    config = Config.model_validate(
        {"model": {"arch": "hybrid", **sizes}, "optimizer": {"name": optimizer}, "trainer": trainer}
    )
    with generators_preserved():
        ids = torch.randint(shape.vocab_size, (rows, shape.context))
        trial = Trainer(GPT(config.model), list(zip(ids, ids, strict=True)), config)
        with trial.engine.session():
            return 6 * shape.parameters * ids.numel() / seconds_per_step(trial, 0.3)
