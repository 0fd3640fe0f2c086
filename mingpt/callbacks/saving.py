"""When `best`, `last` and the snapshots are written."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from mingpt.callbacks.validation import EvaluationPaused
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
    """`template` holds what all the files have in common.

    `flush_logs` are called first, so that no log is behind the checkpoint that a run resumes from.
    """

    def __init__(
        self, run: Run, template: Checkpoint, flush_logs: Sequence[Callable[[], None]] = ()
    ) -> None:
        self.run, self.template, self.flush_logs = run, template, flush_logs

    def on_start(self, trainer: Trainer) -> None:
        count, steps = trainer.settings.snapshots, trainer.settings.max_iters
        self.snapshot_steps = {math.ceil(steps * number / count) for number in range(1, count + 1)}
        self.started = self.saved_at = time.monotonic()
        size = sum(parameter.nbytes for parameter in trainer.model.parameters())
        self.save_seconds = 0.01 + size / 2e8  # a first guess

        # After a crash `best` can be newer than `last`, so the files say what there is to beat.
        best = self.run.best_weights() if trainer.ranks.is_first else None
        agreed = trainer.ranks.agree(best.val_loss if best else None)
        self.best_loss = math.inf if agreed is None else agreed
        if best and best.val_loss is not None and best.path == self.run.checkpoint("last"):
            self._write(trainer, "best", best.val_loss)  # it was deleted, and `last` will move on

    def on_record(self, trainer: Trainer) -> None:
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

    def on_finish(self, trainer: Trainer) -> None:
        is_paused = isinstance(sys.exception(), EvaluationPaused)
        if is_paused and 0 < trainer.step != trainer.recorded_step and _is_finite(trainer):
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
            self.saved_at = time.monotonic()
            self.save_seconds = self.saved_at - started


def _is_finite(trainer: Trainer) -> bool:
    return trainer.meter.is_finite() and all_finite(trainer.model.parameters())
