"""The training curves, and the watch for NaN."""

import time
from typing import Any

import torch
from torch import Tensor

from mingpt.data.batches import Batch
from mingpt.errors import Diverged
from mingpt.hardware.runtime import Runtime

MAX_UNCHECKED_STEPS = 1000


class Meter:
    """Sums over the steps between two logged points.

    The sums stay on the device, because reading one would make the host wait for it.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.loss_sum = torch.zeros((), device=runtime.device)
        self.unchecked: list[Tensor] = []  # one number a step, which is finite if that step was
        self.first_bad_step: int | None = None
        self.step = self.last_logged_step = self.tokens = 0
        self.seconds = self.started = 0.0

    def start_step(self) -> None:
        self.started = time.perf_counter()

    def end_step(self, loss: Tensor, grad_norm: Tensor, lr: float, batch: Batch) -> None:
        self.step += 1
        self.grad_norm, self.lr = grad_norm, lr
        # In float16, gradients overflow now and then on purpose, and those steps are dropped.
        self.unchecked.append(loss if self.runtime.precision == "float16" else loss + grad_norm)
        if len(self.unchecked) >= MAX_UNCHECKED_STEPS:
            self.require_finite()
        self.loss_sum += loss
        self.tokens += batch.token_count
        self.seconds += time.perf_counter() - self.started

    def report(self) -> dict[str, float]:
        """The metrics of the steps since the last report, or none if there were no such steps."""
        if not self.tokens:
            return {}
        started = time.perf_counter()
        self.require_finite()  # this waits for the device, and that wait is training time
        metrics = {
            "train_loss": self.loss_sum.item() / (self.step - self.last_logged_step),
            "lr": self.lr,
            "grad_norm": self.grad_norm.item(),
            "tokens_per_second": self.tokens / (self.seconds + time.perf_counter() - started),
        }
        self.loss_sum.zero_()
        self.last_logged_step, self.tokens, self.seconds = self.step, 0, 0.0
        return metrics

    def is_finite(self) -> bool:
        """Whether every loss and gradient so far was."""
        if self.unchecked and self.first_bad_step is None:
            flags = torch.stack(self.unchecked).isfinite().tolist()
            if not all(flags):
                self.first_bad_step = self.step - len(flags) + 1 + flags.index(False)
        self.unchecked = []
        return self.first_bad_step is None

    def require_finite(self) -> None:
        if not self.is_finite():
            raise Diverged(self.first_bad_step or self.step)

    def state_dict(self) -> dict[str, Any]:
        return {"last_logged_step": self.last_logged_step, "loss_sum": self.loss_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.last_logged_step = state["step"], state["last_logged_step"]
        self.loss_sum.copy_(state["loss_sum"])
