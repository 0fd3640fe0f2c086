"""When `best`, `last` and the snapshots are written."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from mingpt.errors import Diverged
from mingpt.hardware.devices import all_finite
from mingpt.storage import checkpoint, trainer_state
from mingpt.storage.checkpoint import Checkpoint
from mingpt.storage.runs import Run
from mingpt.trainer import Callback, Trainer

MAX_SECONDS_UNSAVED = 600
MIN_WORK_PER_SAVE = 15  # an extra save waits for this many times its own duration
CHEAP_SAVE_SECONDS = 0.3  # the very first step is saved if that takes less than this


class Saving(Callback):
    """`template` holds what all the files have in common."""

    def __init__(self, run: Run, template: Checkpoint) -> None:
        self.run, self.template = run, template
        # These come before each save, so that no log is behind the point that a run resumes from.
        self.flush_logs: Sequence[Callable[[], None]] = ()
        self.saved_step = math.inf  # until the run has started, there is nothing to rescue
        self.updating_from = -1

    def on_start(self, trainer: Trainer) -> None:
        count, steps = trainer.settings.snapshots, trainer.settings.max_iters
        self.snapshot_steps = {math.ceil(steps * number / count) for number in range(1, count + 1)}
        self.saved_step, self.recorded_step = trainer.step, trainer.recorded_step
        self.started = self.saved_at = time.monotonic()
        size = sum(parameter.nbytes for parameter in trainer.model.parameters())
        self.save_seconds = 0.01 + size / 2e8  # a first guess

        # After a crash `best` can be newer than `last`, so the files say what there is to beat.
        best = self.run.best_weights() if trainer.ranks.is_first else None
        agreed = trainer.ranks.agree(best.val_loss if best else None)
        self.best_loss = math.inf if agreed is None else agreed
        if best and best.val_loss is not None and best.path == self.run.checkpoint("last"):
            self._write(trainer, "best", best.val_loss)  # it was deleted, and `last` will move on

    def on_before_step(self, trainer: Trainer) -> None:
        self.updating_from = trainer.step

    def on_record(self, trainer: Trainer) -> None:
        self.recorded_step = trainer.step
        if trainer.step == 0:
            return  # these weights have learned nothing, so they must never stand for the run
        names = []
        if trainer.metrics.get("val_loss", math.inf) < self.best_loss:
            self.best_loss = trainer.metrics["val_loss"]
            names.append("best")
        if trainer.step in self.snapshot_steps:
            names.append(f"step-{trainer.step}")
        if trainer.is_due(trainer.settings.checkpoint_interval) or trainer.stopping.signal:
            names.append("last")
        if names and not _is_finite(trainer):
            trainer.meter.require_finite()
            raise Diverged(trainer.step)
        if "last" not in names and self._is_extra_save_due(trainer) and _is_finite(trainer):
            names.append("last")
        for name in names:
            self._write(trainer, name, trainer.metrics.get("val_loss"))

    def rescue(self, trainer: Trainer) -> None:
        """After an error or a paused evaluation, save the finished steps that `last` lacks."""
        is_half_updated = self.updating_from == trainer.step
        if trainer.step > self.saved_step and not is_half_updated and _is_finite(trainer):
            # Unless our turn came, this step is not in the logs, and resuming records it again.
            trainer.recorded_step = self.recorded_step
            self._write(trainer, "last", None)

    def _is_extra_save_due(self, trainer: Trainer) -> bool:
        """A run that is killed should lose at most half its time, and at most ten minutes."""
        if trainer.step == 1 and self.save_seconds < CHEAP_SAVE_SECONDS:
            return trainer.ranks.is_first
        at_risk = time.monotonic() - self.saved_at
        patience = min(self.saved_at - self.started, MAX_SECONDS_UNSAVED)
        return trainer.ranks.is_first and at_risk > max(
            patience, MIN_WORK_PER_SAVE * self.save_seconds
        )

    def _write(self, trainer: Trainer, name: str, val_loss: float | None) -> None:
        if not trainer.ranks.is_first:
            return
        started = time.monotonic()
        for flush in self.flush_logs:
            flush()
        content = replace(
            self.template,
            weights=checkpoint.weights_of(trainer.model),
            step=trainer.step,
            val_loss=val_loss,
            trainer_state=trainer_state.collect(trainer) if name == "last" else None,
        )
        checkpoint.save(content, self.run.checkpoint(name))
        if name == "last":
            self.saved_step, self.saved_at = trainer.step, time.monotonic()
            self.save_seconds = self.saved_at - started


def _is_finite(trainer: Trainer) -> bool:
    return trainer.meter.is_finite() and all_finite(trainer.model.parameters())
