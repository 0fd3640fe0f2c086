"""Putting a schedule's rate into the optimiser, beside callbacks that change it too."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class Scheduler:
    """Sets each group's `lr` to its peak times the schedule's factor.

    It chains with other schedulers as PyTorch's own do: if a rate is changed between two steps, the
    change stands, and the schedule goes on from there in proportion. A change in `on_before_step`
    holds for that step alone.
    """

    def __init__(self, optimizer: Optimizer, schedule: Callable[[int], float]) -> None:
        self.optimizer, self.schedule = optimizer, schedule
        self.used = 0.0  # the first group's rate in the latest update
        self._step = 0
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])  # PyTorch's name for the peak
        self.plan(0)
        optimizer.register_step_post_hook(self._after_update)

    def set_rate(self, step: int) -> None:
        """Settle the rate of the update that follows `step` finished ones."""
        if step != self._step:
            self.plan(step)
        for group in self.optimizer.param_groups:
            if group["lr"] != group.get("planned_lr", group["lr"]):
                scheduled = group["initial_lr"] * self.schedule(step)
                group["lr_factor"] = group["lr"] / scheduled if scheduled else 1.0

    def plan(self, step: int) -> None:
        self._step, factor = step, self.schedule(step)
        for group in self.optimizer.param_groups:
            peak = group.setdefault("initial_lr", group["lr"])
            group["lr"] = group["planned_lr"] = peak * factor * group.get("lr_factor", 1.0)

    def _after_update(self, *_: Any) -> None:
        self.used = float(self.optimizer.param_groups[0]["lr"])
        self.plan(self._step + 1)
